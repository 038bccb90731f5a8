import jinja2
import pytest

from mag.chat.templates import sandbox
from mag.chat.templates.sandbox import TemplateError


def render(source, **variables):
    return sandbox.render(sandbox.compile_template(source, str), variables)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 1 << 20)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ ''.__class__ }}", "may not use '__class__'"),
        ("{{ raise_exception.__globals__ }}", "may not use"),
        ("{{ items.append(1) }}", "may not use 'append'"),
        ("{% include 'other' %}", "no loader"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran"),
        (
            "{% macro f(n) %}{% if n %}{{ f(n-1) ~ f(n-1) }}{% endif %}{% endmacro %}{{ f(60) }}",
            "ran",
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 10000000000 }}", "characters"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        ("{{ 'a'.ljust(10000000000) }}", "may not use"),
        ("{{ 'a' | center(10000000000) }}", "No filter"),
        ("{{ '{:10000000000}'.format(1) }}", "format"),
        ("{{ ('a' * 99999).replace('a', 'a' * 99999) }}", "characters"),
        ("{{ range(99999) | join('a' * 99999) }}", "characters"),
        (
            "{% set n = namespace(s='a') %}"
            "{% for i in range(64) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "characters",
        ),
        ("{% for i in range(99999) %}{{ 'a' * 999 }}{% endfor %}", "characters"),
        ("{{ raise_exception('Roles must\nalternate.') }}", "Roles must alternate."),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_faulty_template_fails_with_its_cause(source, cause):
    with pytest.raises(TemplateError, match=cause):
        render(source, items=[])


def test_tojson_keeps_order_and_markup():
    assert render("{{ x | tojson }}", x={"b": "<é&>", "a": 1}) == '{"b": "<é&>", "a": 1}'


def test_loops_keep_their_helpers():
    source = "{% for x in 'abc' %}{{ loop.revindex }}{{ loop.nextitem }}{% endfor %}"
    assert render(source) == "3b2c1"


@pytest.mark.parametrize(
    ("loop", "read"),
    [
        ("x in items %}{% if not n.done %}{{ x }}{% set n.done = x.done %}{% endif %}", 3),
        ("x in items %}{% if n.done %}{% else %}{{ x }}{% set n.done = x.done %}{% endif %}", 3),
        ("x in items %}{% if not n.done %}{% set n.done = x.done %}{% else %}.{% endif %}", 6),
        ("x in items %}{% if not n.done %}{% set n.done = x.done %}{% endif %}.", 6),
        ("x in items %}{% if not n.items %}{% endif %}{% else %}none", 6),
        ("x in items %}{% if not x.done %}{{ x }}{% endif %}", 6),
        ("x in items %}{% if not loop.first %}{{ x }}{% endif %}", 6),
    ],
)
def test_a_loop_ends_early_only_if_the_rest_would_do_nothing(loop, read):
    source = "{% set n = namespace(done=false, items=1) %}{% for " + loop + "{% endfor %}"
    items = [{"done": i == 1} for i in range(6)]
    assert render(source, items=(rest := iter(items))) == jinja2.Template(source).render(
        items=items
    )
    assert len(items) - len([*rest]) == read
