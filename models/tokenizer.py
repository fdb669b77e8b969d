"""A checkpoint's tokenizer."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from wgpu_ep.errors import InputError, ModelError
from wgpu_ep.models.checkpoint import Checkpoint, import_extra, read_config
from wgpu_ep.models.weights import Config

SETTINGS_FILE = "tokenizer_config.json"
_TOKENIZER_FILE = "tokenizer.json"
_VOCABULARY_FILE = "vocab.txt"
_BERT_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


class Tokenizer:
    """Never pads or truncates: text that the model cannot hold is an error."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        limit_key = "n_positions" if "n_positions" in config.values else "max_position_embeddings"
        self.max_tokens = config.size(limit_key)
        self._vocabulary_size = config.size("vocab_size")
        self.path = checkpoint.find(_TOKENIZER_FILE, _VOCABULARY_FILE)
        if self.path.name == _TOKENIZER_FILE:
            self._compiled = checkpoint.read(_TOKENIZER_FILE, _read_tokenizer)
        else:
            settings = checkpoint.read(SETTINGS_FILE, read_config)
            self._compiled = checkpoint.read(_VOCABULARY_FILE, partial(_read_vocabulary, settings))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        excerpt = repr(text if len(text) <= 40 else f"{text[:40]}...")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text {excerpt} is not valid Unicode") from error
        ids: list[int] = self._compiled.encode(text, add_special_tokens=add_special_tokens).ids
        if len(ids) > self.max_tokens:
            raise InputError(
                f"the text {excerpt} has {len(ids)} tokens, "
                f"and the model takes at most {self.max_tokens}"
            )
        if max(ids, default=0) >= self._vocabulary_size:
            raise ModelError(
                f"{self.path} gives token id {max(ids)}, "
                f"and the model has only {self._vocabulary_size} tokens"
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._compiled.decode(ids, skip_special_tokens=False))

    def decode_stream(self) -> Any:
        """Its `step(id)` returns the new text, or None while a character is still incomplete."""
        return self._compiled.decode_stream(skip_special_tokens=True)

    def token_id(self, token: str) -> int:
        if (token_id := self._compiled.token_to_id(token)) is None:
            raise ModelError(f"{self.path} has no {token} token")
        return int(token_id)


def _read_tokenizer(path: Path) -> Any:
    tokenizer = import_extra("tokenizers").Tokenizer.from_file(str(path))
    # Some files ask for a fixed length, and padding would change a quantized model's results.
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()


def _read_vocabulary(settings: Config, path: Path) -> Any:
    """BERT's WordPiece tokenizer, for checkpoints older than tokenizer.json."""
    library = import_extra("tokenizers")
    # Not splitlines(): some tokens are characters that it takes for line ends.
    tokens = path.read_text(encoding="utf-8").removesuffix("\n").split("\n")
    ids = {token: index for index, token in enumerate(tokens)}
    if missing := [token for token in _BERT_SPECIAL_TOKENS if token not in ids]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    tokenizer = library.Tokenizer(library.models.WordPiece(ids))
    tokenizer.add_special_tokens(list(_BERT_SPECIAL_TOKENS))
    tokenizer.normalizer = library.normalizers.BertNormalizer(
        lowercase=bool(settings.values.get("do_lower_case", True)),
        strip_accents=settings.values.get("strip_accents"),
    )
    tokenizer.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = library.processors.TemplateProcessing(
        single=[{"ids": [ids["[CLS]"]]}, {"seq": "A"}, {"ids": [ids["[SEP]"]]}]
    )
    tokenizer.decoder = library.decoders.WordPiece()
    return tokenizer.compile()
