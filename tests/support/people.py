"""Gives people keys in tests, in the `MAG_HOME` of the `own_home` fixture."""

from mag.server.access import keys


def add_person(name, **limits):
    """Gives the key."""
    key = keys.new_key()
    with keys.editing(keys.keys_file()) as entries:
        entries.append(keys.Entry.new(name, key).model_copy(update=limits))
    return key


def remove_person(name):
    with keys.editing(keys.keys_file()) as entries:
        entries[:] = [entry for entry in entries if entry.name != name]


def bearer(key):
    return {"authorization": f"Bearer {key}"}
