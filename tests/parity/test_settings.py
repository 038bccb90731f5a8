"""Each setting of config.json, dropped or changed: mag follows transformers, or refuses."""

import copy
import json
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.models import trace
from tests.support.logits import loaded, mean_kl, prose_tokens
from tests.support.models import FAMILIES, tiny_model
from tests.support.oracles import transformers_logits
from tests.support.parity import TIES

DROPPED = object()
NOT_MATHS = re.compile(
    "token_id|dropout|initializer|aux_loss|^output_|return_dict|use_cache|label|chunk_size_feed"
    "|transformers_version|_name_or_path|architectures|model_type"
)


def drops(group, above=()):
    for key, value in group.items():
        if key != "model_type":
            yield (*above, key), DROPPED
        if isinstance(value, dict):
            yield from drops(value, (*above, key))


def other_values(key, value):
    match value:
        case bool():
            return [not value]
        case int():
            return [32 if value > 20_000 else 2 * value or 1]
        case float():
            return [0.05 if "eps" in key else 3 * value or 0.5]
        case None:
            return [2, True]
    return ["relu"] if "act" in key else []


def edits(folder):
    """Writes each in turn, and names it. Changes cover every setting that transformers knows."""
    path = folder / "config.json"
    whole = json.loads(path.read_text())
    known = AutoConfig.from_pretrained(folder).get_text_config().to_dict()
    changes = [
        ((key,), other)
        for key, value in known.items()
        if not NOT_MATHS.search(key)
        for other in other_values(key, value)
    ]
    for keys, value in (*drops(whole.get("text_config", whole)), *changes):
        edited = copy.deepcopy(whole)
        group = edited.get("text_config", edited)
        for key in keys[:-1]:
            group = group[key]
        if value is DROPPED:
            del group[keys[-1]]
        else:
            group[keys[-1]] = value
        path.write_text(json.dumps(edited))
        yield f"{'.'.join(keys)} {'dropped' if value is DROPPED else value}"


def answer_of_transformers(folder, tokens):
    """`None` if it cannot run the folder. It would make up a default-sized model before failing."""
    try:
        with torch.device("meta"):
            config = AutoConfig.from_pretrained(folder).get_text_config()
            size = AutoModelForCausalLM.from_config(config).num_parameters()
        return transformers_logits(folder, tokens) if size < 3e7 else None
    except Exception:
        return None


@pytest.mark.parametrize("family", [*FAMILIES, "granite", "gemma4unified"])
def test_no_setting_is_passed_over_or_given_another_default(tmp_path, family):
    folder = tiny_model(tmp_path, family, "hf")
    tokens, errors = prose_tokens(folder, 130), {}
    for edit in edits(folder):
        try:
            trace(open_checkpoint(folder, "none"))
        except MagError:
            continue
        if (expected := answer_of_transformers(folder, tokens)) is not None:
            with loaded(folder) as model:
                errors[edit] = mean_kl(expected, model.logits(tokens))
    assert len(errors) >= 5
    assert not {edit: kl for edit, kl in errors.items() if not kl < TIES}
