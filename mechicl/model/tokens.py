"""Checking tokens, and reading and writing their names, with HookedTransformer's methods."""

from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int
from torch import Tensor, nn

from mechicl.errors import MechiclError
from mechicl.model.architecture import ModelConfig
from mechicl.model.embedding import Embed
from mechicl.task.episodes import Episodes

# For the memory of sampled tokens: the data, and how its images were numbered.
_NUMBERINGS: WeakKeyDictionary[torch.UntypedStorage, tuple[str, int]] = WeakKeyDictionary()


def refuse_bos(prepend_bos: bool | None) -> None:
    if prepend_bos:
        raise MechiclError("An episode has no beginning-of-sequence token: leave prepend_bos out, or give False.")


class Tokens(nn.Module):
    cfg: ModelConfig
    embed: Embed
    _numbering = "", 0

    def claim(self, episodes: Episodes) -> Episodes:
        """Notes that these tokens are this model's, so that a model which numbers its images otherwise refuses them."""
        _NUMBERINGS[episodes.tokens.untyped_storage()] = self._numbering
        return episodes

    def to_str_tokens(self, tokens: Any, prepend_bos: bool | None = None, padding_side: Any = None) -> list[Any]:
        """``"label 7"`` or ``"image 12990"`` for each token, which ``to_tokens`` reads back."""
        tokens = self.to_tokens(tokens) if isinstance(tokens, str) else torch.atleast_1d(torch.as_tensor(tokens))
        refuse_bos(prepend_bos)
        if (tokens < 0).any():
            raise MechiclError("A token is out of range: none is negative.")
        if tokens.ndim > 1:
            return self.to_str_tokens(tokens[0]) if len(tokens) == 1 else [self.to_str_tokens(row) for row in tokens]
        return [f"{'label' if token < self.cfg.d_vocab else 'image'} {token}" for token in tokens.tolist()]

    def to_string(self, tokens: Any) -> Any:
        """The names of ``to_str_tokens``, joined by commas. A batch gives a list."""
        tokens = torch.as_tensor(tokens)
        return [self.to_string(row) for row in tokens] if tokens.ndim > 1 else ", ".join(self.to_str_tokens(tokens))

    def to_single_str_token(self, int_token: Any) -> str:
        return self.to_str_tokens(self.to_tokens([int(int_token)]))[0]

    def to_single_token(self, name: str) -> int:
        number = name.rpartition(" ")[2]
        known = number.isdecimal() and len(number) < 12 and self.embed.holds(torch.tensor([int(number)]))
        if not (known and name in (number, *self.to_str_tokens(int(number)))):
            raise MechiclError(f"{name!r} names no token: this model reads no text, so write one like 'label 7'.")
        return int(number)

    def get_token_position(
        self, single_token: Any, input: Any, mode: str = "first", prepend_bos: bool | None = None, **_: Any
    ) -> int:
        """Where a token, given by its id or its name, stands ``first`` or ``last`` in one episode."""
        tokens = self.to_tokens(input, prepend_bos=prepend_bos)
        if len(tokens) != 1 or mode not in ("first", "last"):
            raise MechiclError("A position is looked for in one episode, with mode 'first' or 'last'.")
        token = self.to_single_token(single_token) if isinstance(single_token, str) else int(single_token)
        if not (places := (tokens[0] == token).nonzero().flatten().tolist()):
            raise MechiclError(f"{single_token!r} is not in this episode: use one of {self.to_string(tokens[0])}.")
        return places[0 if mode == "first" else -1]

    def to_tokens(self, input: Any, prepend_bos: bool | None = None, **_: Any) -> Int[Tensor, "batch pos"]:
        """A batch of tokens on the model's device, from ids or from the names that ``to_str_tokens`` gives."""
        refuse_bos(prepend_bos)
        if isinstance(input, Episodes):
            raise MechiclError("The model takes tokens, not episodes: give batch.tokens.")
        if isinstance(input, str):
            input = input.split(", ")
        try:
            tokens = torch.atleast_2d(torch.as_tensor(self._read_names(input)))
        except (TypeError, ValueError, RuntimeError) as error:
            if isinstance(error, MechiclError):
                raise
            raise MechiclError(f"These are not tokens ({error}): give integers, in rows of one length.") from error
        if tokens.ndim != 2 or not tokens.numel() or tokens.shape[1] > self.cfg.n_ctx:
            raise MechiclError(f"Tokens of shape {list(tokens.shape)} do not fit: give [batch, 1 to {self.cfg.n_ctx}].")
        return self._checked_ids(tokens)

    def _read_names(self, input: Any) -> Any:
        if isinstance(input, str):
            return self._read_names(input.split(", ")) if ", " in input else self.to_single_token(input)
        return [self._read_names(item) for item in input] if isinstance(input, list | tuple) else input

    def _checked_ids(self, tokens: Tensor) -> Int[Tensor, "..."]:
        if tokens.is_floating_point() or tokens.dtype == torch.bool:
            raise MechiclError("The model takes integer tokens: for pixels, use forward_images or tokenize.")
        foreign = False
        # Inside torch.func's transforms, a tensor has no memory of its own.
        with suppress(NotImplementedError):
            foreign = _NUMBERINGS.get(tokens.untyped_storage(), self._numbering) != self._numbering
        tokens = tokens.long()
        if not tokens.is_meta and not self.embed.holds(tokens):
            raise MechiclError(
                f"A token is out of range: this model has 0 to {self.embed.size - 1}, and those that it has tokenized. "
                "Tokens belong to the model that sampled or tokenized them."
            )
        if foreign:
            raise MechiclError(
                f"These tokens were sampled from a model with other images than {self.cfg.model_name}: sample them "
                "again from this one."
            )
        return tokens.to(self.embed.W_E.device)
