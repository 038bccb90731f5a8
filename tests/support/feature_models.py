"""A family's tiny model with all that may go with it: encoder, drafters and adapters."""

from functools import cached_property

from safetensors.numpy import save_file

from tests.support import drafters
from tests.support.adapters import NO_LAYER, merged, tiny_adapter
from tests.support.configs import realistic_routing
from tests.support.feature_matrix import BLOCK_DRAFTERS, SEEING, WITH_MTP
from tests.support.models import VOCABULARY, edit_json, tiny_model
from tests.support.vision import tiny_vision_model

_OUTSIDE = rf"{NO_LAYER}|\.experts\.|indexer|^model\.layers\.3\.(?=self_attn|mlp)"  # GLM's MTP head
_ADAPTED = {
    "a": "q_proj|q_b_proj|v_proj|in_proj_qkv|in_proj_qkvz|in_proj",
    "b": "o_proj|out_proj|up_proj|down_proj|w2",
}


class Kit:
    """Each file is written when it is first wanted."""

    def __init__(self, folder, family):
        self.folder, self.family, self._made = folder, family, {}
        self.vocabulary = VOCABULARY + 4 * (family in SEEING)

    @cached_property
    def base(self):
        family, settings = self.family, realistic_routing(self.family)
        if family in SEEING:
            path = tiny_vision_model(self.folder, family, **settings)[0]
        else:
            path = tiny_model(self.folder, family, "hf", settings=settings)
        if family in WITH_MTP:
            with_head = drafters.mtp(self.folder / "mtp", family).hf[0]
            tensors = drafters.weights_of(with_head) | drafters.weights_of(path)
            save_file(tensors, path / "model.safetensors", {"format": "pt"})
            if family.startswith("glm"):
                edit_json(path / "config.json", num_nextn_predict_layers=1)
        return path

    def draft(self, kind):
        """The value of `--draft`. The model is its own smaller model, so drafts are accepted."""
        folder, size = self.folder / kind, {"vocab_size": self.vocabulary}
        if kind in BLOCK_DRAFTERS:
            return self._once(kind, lambda: drafters.block(folder, kind, "llama", **size).hf[1])
        if kind == "assistant":
            family = self.family if self.family.startswith("gemma4") else "gemma4"
            return self._once(kind, lambda: drafters.assistant(folder, family, **size).hf[1])
        return self.base if kind == "model" else kind

    def adapter(self, name):
        modules, seed = rf"^(?!.*(?:{_OUTSIDE})).*\.(?:{_ADAPTED[name]})", ord(name)
        own = {"modules": modules, "rank": 4 + 36 * (name == "b")}
        own["lora_alpha"] = own["rank"] / 4
        return self._once(name, lambda: tiny_adapter(self.base, self.folder / name, seed, **own))

    def merged(self, name):
        folder = self.folder / f"{name}-merged"
        return self._once(folder, lambda: merged(self.base, self.adapter(name), folder))

    def _once(self, key, make):
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]
