"""FlashInfer's own rules for the two operators of DeepSeek's sparse attention."""

from collections.abc import Callable
from typing import Any

import torch

from kernelcup.correctness.match import Match, Tolerance, match_outputs
from kernelcup.formats.flashinfer.checker import TOLERANCE, DefinedProblem, Outputs
from kernelcup.formats.flashinfer.schema import TensorSpec

SCALE_BYTES = 4
ANY_VALUES = Tolerance(rtol=0.0, atol=2.0**65, same_dtype=True)


class SparseAttentionProblem(DefinedProblem):
    """An entry may leave out the second output, the log-sum-exp."""

    def _by_name(self, output: Any, device: torch.device) -> Any:
        parts = output if isinstance(output, tuple | list) else [output]
        if len(parts) == 1 and isinstance(parts[0], torch.Tensor):
            return {self.output_names[0]: parts[0]}
        return super()._by_name(output, device)

    def _compare(self, data: tuple[Any, ...], got: Any, expected: Outputs) -> Match:
        first = self.output_names[0]
        if isinstance(got, dict) and got.keys() == {first}:
            expected = {first: expected[first]}
        return super()._compare(data, got, expected)


class TopkIndexerProblem(DefinedProblem):
    """Scores tie, so any tokens are right, in any order, that score as high as the reference's.

    A page of the cache holds its tokens' FP8 keys, and then a float32 scale for each token.
    """

    @property
    def check_implementation(self) -> Callable[[Any, Any], Match]:
        """This is more than a tolerance, so the rule for integers must not be applied to it."""
        return super().check_implementation.__call__  # type: ignore[operator, no-any-return]

    def _draw(
        self, name: str, spec: TensorSpec, shape: list[int], generator: torch.Generator
    ) -> torch.Tensor:
        if name != "k_index_cache_fp8":
            return super()._draw(name, spec, shape, generator)
        pages, page_size, _, width = shape
        keys = torch.randn(
            pages, page_size, width - SCALE_BYTES, generator=generator, device=generator.device
        )
        scales = keys.abs().amax(2, keepdim=True).clamp(min=1e-4) / torch.finfo(torch.float8_e4m3fn).max
        parts = (keys / scales).to(torch.float8_e4m3fn), scales
        return torch.cat([part.flatten(1).view(torch.int8) for part in parts], dim=1).view(shape)

    def _compare(self, data: tuple[Any, ...], got: Any, expected: Outputs) -> Match:
        if not (form := match_outputs(got, expected, ANY_VALUES)).passed:
            return form
        inputs = dict(zip(self._definition.inputs, data, strict=True))
        chosen, best = (outputs[self.output_names[0]].long() for outputs in (got, expected))
        ordered = chosen.sort().values
        for flaw, places in (
            ("is in none of its sequence's pages, or past its end", ~_reachable(ordered, inputs)),
            ("is chosen twice", ordered.diff(prepend=ordered[:, :1] - 1) == 0),
        ):
            # A negative index is padding.
            for row, column in (places & (ordered >= 0)).nonzero()[:1].tolist():
                return Match(False, f"In row {row}, the token {ordered[row, column].item()} {flaw}.")
        name = "scores of the chosen tokens, sorted"
        return match_outputs({name: _scores(chosen, inputs)}, {name: _scores(best, inputs)}, TOLERANCE)


def _reachable(tokens: torch.Tensor, inputs: Outputs) -> torch.Tensor:
    page_size = inputs["k_index_cache_fp8"].shape[1]
    offsets = torch.arange(page_size, device=tokens.device)
    listed = (inputs["block_table"].long()[:, :, None] * page_size + offsets).flatten(1)
    is_past_end = torch.arange(listed.shape[1], device=tokens.device) >= inputs["seq_lens"][:, None]
    listed = listed.masked_fill(is_past_end, -1).sort().values
    return torch.searchsorted(listed, tokens, right=True) > torch.searchsorted(listed, tokens)


def _scores(tokens: torch.Tensor, inputs: Outputs) -> torch.Tensor:
    """The scores of each row's tokens, in ascending order. Padding scores minus infinity."""
    cache = inputs["k_index_cache_fp8"]
    _, page_size, _, width = cache.shape
    key_bytes, scale_bytes = cache.flatten(1).tensor_split([page_size * (width - SCALE_BYTES)], dim=1)
    rows = tokens.clamp(min=0)
    keys = key_bytes.reshape(-1, width - SCALE_BYTES)[rows].view(torch.float8_e4m3fn).float()
    keys *= scale_bytes.reshape(-1, SCALE_BYTES)[rows].view(torch.float32)
    by_head = (inputs["q_index_fp8"].float() @ keys.mT).relu()
    scores: torch.Tensor = (by_head * inputs["weights"][:, :, None]).sum(1)
    return scores.masked_fill(tokens < 0, -torch.inf).sort().values
