"""What drafters should compute: by transformers where it can, else in plain PyTorch.

Each takes a session's tokens, ending in the anchor, and the guesses that were made after them. It
returns the logits behind each guess, and what the token before that guess adds to them.
"""

import json

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from tests.support.configs import FULL, SLIDING
from tests.support.drafters import weights_of
from tests.support.oracles import transformers_model

_INPUTS = "embedding", "hidden"


def _tensors(folder):
    return {name: torch.from_numpy(w) for name, w in weights_of(folder).items()}


class Mtp:
    """The head's layers and last norm run as a model of their own."""

    def __init__(self, target, drafter):
        self.target = transformers_model(target)
        self.head = transformers_model(target.parent / "head" / target.name).model
        w = _tensors(drafter)
        self.streams = "mtp.fc_hidden.weight" in w
        if self.streams:
            w["mtp.fc.weight"] = torch.cat([w[f"mtp.fc_{x}.weight"] for x in _INPUTS], 1)
        if "mtp.fc.weight" in w:
            self.gains = [1 + w[f"mtp.pre_fc_norm_{x}.weight"] for x in _INPUTS]
            self.fc = w["mtp.fc.weight"]
        else:
            at = next(name for name in w if "eh_proj" in name).removesuffix("eh_proj.weight")
            self.gains = [w[f"{at}{x}norm.weight"] for x in "eh"]
            self.fc = w[f"{at}eh_proj.weight"]

    def with_streams(self, tokens, guesses):
        """Hyper-connections hand on their streams as they are before the last mixer."""
        made = {}
        hooks = [
            *(
                model.hyper_connection_mixer.register_forward_pre_hook(
                    lambda _, inputs: made.update(streams=inputs[0])
                )
                for model in (self.target.model, self.head)
            ),
            self.head.layers[0].register_forward_pre_hook(
                lambda _, inputs: (made["x"], *inputs[1:])
            ),
        ]
        self.target.model(torch.tensor([tokens[:-1]]), use_cache=False)
        hidden, outs = torch.nn.functional.pad(made["streams"], (0, 0, 1, 0)), []
        for count in range(len(guesses)):
            token = self.target.get_input_embeddings()(torch.tensor([tokens + guesses[:count]]))
            width = token.shape[-1:]
            each = rms_norm(hidden.unflatten(-1, (-1, *width)), width, None, 1e-5)
            token = rms_norm(token, width, self.gains[0], 1e-5)[:, :, None].expand_as(each)
            both = torch.cat([token, each * self.gains[1].view(-1, *width)], -1)
            made["x"] = linear(both, self.fc).flatten(2)
            outs.append(self.head(inputs_embeds=token[:, :, 0], use_cache=False)[0][0, -1])
            hidden = torch.cat([hidden, made["streams"][:, -1:]], 1)
        for hook in hooks:
            hook.remove()
        return self.target.lm_head(torch.stack(outs)), 0

    def __call__(self, tokens, guesses):
        if self.streams:
            return self.with_streams(tokens, guesses)
        hidden = self.target.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        hidden = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], 1)
        for made in range(len(guesses)):
            both = (
                self.target.get_input_embeddings()(torch.tensor([tokens + guesses[:made]])),
                hidden,
            )
            normed = [rms_norm(x, g.shape, g, 1e-5) for x, g in zip(both, self.gains, strict=True)]
            x = linear(torch.cat(normed, -1), self.fc)
            out = self.head(inputs_embeds=x, use_cache=False).last_hidden_state
            hidden = torch.cat([hidden, out[:, -1:]], 1)
        return self.target.lm_head(hidden[0, len(tokens) :]), 0


class Assistant:
    def __init__(self, target, drafter):
        self.target, self.assistant = transformers_model(target), transformers_model(drafter)

    def __call__(self, tokens, guesses):
        ids, options = torch.tensor([tokens[:-1]]), {"return_shared_kv_states": True}
        out = self.target.model(ids, use_cache=False, **options)
        hidden, shared, logits = out.last_hidden_state[:, -1:], dict(out.shared_kv_states), []
        # A window counts the query's own position, for which there is no key yet.
        seen = self.target.config.get_text_config().sliding_window - 1
        shared[SLIDING] = tuple(side[:, :, -seen:] for side in shared[SLIDING])
        for token in [tokens[-1], *guesses[:-1]]:
            embedded = self.target.get_input_embeddings()(torch.tensor([[token]]))
            out = self.assistant(
                inputs_embeds=torch.cat([embedded, hidden], -1),
                position_ids=torch.tensor([[len(tokens) - 1]]),
                shared_kv_states=shared,
            )
            hidden = out.last_hidden_state
            logits.append(out.logits[0, 0])
        return torch.stack(logits), 0


class Block:
    """DFlash, with the additions of DFlash2 or DSpark where it has their tensors."""

    def __init__(self, target, drafter):
        from transformers.models.qwen3.modeling_qwen3 import Qwen3Config, Qwen3RotaryEmbedding

        self.target, self.w = transformers_model(target), _tensors(drafter)
        self.c = json.loads((drafter / "config.json").read_text())
        self.c |= self.c["dflash_config"]
        keys = "head_dim", "rope_parameters", "max_position_embeddings"
        self.rotary = Qwen3RotaryEmbedding(Qwen3Config(**{key: self.c[key] for key in keys}))

    def __call__(self, tokens, guesses):
        w, before = self.w, [tokens[-1], *guesses[:-1]]
        hidden = self.hidden(self.taps(tokens[:-1]), self.embedded(tokens[-1]))
        if "markov_head.markov_w1.weight" in w:
            bias = self.times(w["markov_head.markov_w1.weight"][before], "markov_head.markov_w2")
            return self.target.lm_head(hidden), bias
        logits = self.target.lm_head(hidden[1:])
        if "selector_rank" not in self.c:
            return logits, 0
        gate = self.times(hidden[1:], "candidate_selector.hidden_projection")
        leading = w["candidate_selector.predecessor_codebook"][before]
        return logits, linear(leading * gate, w["candidate_selector.successor_codebook"])

    def taps(self, tokens):
        outputs, layers = [], self.target.model.layers
        hooks = [
            layers[i].register_forward_hook(lambda module, inputs, out: outputs.append(out[0]))
            for i in self.c["target_layer_ids"]
        ]
        self.target.model(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.cat(outputs, -1)

    def embedded(self, anchor):
        table = self.w.get("embed_tokens.weight", self.target.get_input_embeddings().weight)
        return table[[anchor] + [self.c["mask_token_id"]] * (self.c["block_size"] - 1)]

    def hidden(self, taps, x):
        context = self.norm(self.times(taps, "fc"), "hidden_norm")
        for i in range(self.c["num_hidden_layers"]):
            at = f"layers.{i}."
            h, conv = self.norm(x, at + "input_layernorm"), at + "attention_conv"
            x = x + self.conv(self.attention(i, context, self.conv(h, h, conv, 0)), h, conv, 1)
            h, conv = self.norm(x, at + "post_attention_layernorm"), at + "mlp_conv"
            gate, up = (
                self.times(self.conv(h, h, conv, 0), f"{at}mlp.{n}_proj") for n in ("gate", "up")
            )
            x = x + self.conv(self.times(silu(gate) * up, at + "mlp.down_proj"), h, conv, 1)
        return self.norm(x, "norm")

    def attention(self, layer, context, x):
        at, both = f"layers.{layer}.self_attn.", torch.cat([context, x])
        q, k, v = (
            self.times(both, f"{at}{n}_proj").unflatten(1, (-1, self.c["head_dim"])).transpose(0, 1)
            for n in "qkv"
        )
        q, k = self.rotated(self.norm(q, at + "q_norm")), self.rotated(self.norm(k, at + "k_norm"))
        seen = self.seen(self.c["layer_types"][layer], len(context))
        mixed = scaled_dot_product_attention(q[:, len(context) :], k, v, seen, enable_gqa=True)
        return self.times(mixed.transpose(0, 1).flatten(1), at + "o_proj")

    def seen(self, kind, past):
        positions = torch.arange(past + self.c["block_size"])
        back = positions[past:, None] - positions
        near = back < (self.c["sliding_window"] if kind == SLIDING else len(positions))
        return near & (back >= 0) if self.c.get("is_causal", kind == SLIDING) else near

    def rotated(self, x):
        half = x.shape[-1] // 2
        cos, sin = (t[0, :, :half] for t in self.rotary(x, torch.arange(x.shape[1])[None]))
        a, b = (
            x.chunk(2, -1)
            if self.c.get("rope_is_neox_style", True)
            else (x[..., ::2], x[..., 1::2])
        )
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def conv(self, x, normed, name, side):
        if "conv_kernel_size" not in self.c:
            return x
        base = self.w[f"{name}.base_kernel"]
        change = self.times(normed, f"{name}.kernel_projection").view(len(x), *base.shape[:2], -1)
        taps = (base + change.repeat_interleave(self.c["conv_group_size"], -1))[:, side]
        rows = [
            sum(taps[i, t] * x[i - t] for t in range(min(i + 1, base.shape[1])))
            for i in range(len(x))
        ]
        return torch.stack(rows)

    def times(self, x, name):
        return linear(x, self.w[f"{name}.weight"])

    def norm(self, x, name):
        return rms_norm(x, x.shape[-1:], self.w[f"{name}.weight"], self.c["rms_norm_eps"])


class DFlash(Block):
    """transformers has plain DFlash, under the name of Muse Glimmer's assistant."""

    def __init__(self, target, drafter):
        from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

        super().__init__(target, drafter)
        settings = {key: value for key, value in self.c.items() if key != "model_type"}
        settings |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        self.model = MuseGlimmerAssistantModel(MuseGlimmerAssistantConfig(**settings))
        w = {name: w for name, w in self.w.items() if name != "embed_tokens.weight"}
        w["encoder.fc.weight"] = w.pop("fc.weight")
        w["encoder.output_norm_enc.weight"] = w.pop("hidden_norm.weight")
        self.model.load_state_dict(w)

    def hidden(self, taps, x):
        masks = {kind: self.seen(kind, len(taps))[None, None] for kind in (SLIDING, FULL)}
        return self.model(x[None], taps[None], attention_mask=masks).last_hidden_state[0]


def oracle_of(pair):
    return {"mtp": Mtp, "assistant": Assistant, "dflash": DFlash}.get(pair.kind, Block)(*pair.hf)
