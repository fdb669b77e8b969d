"""Prompts for an instruction-tuned decoder."""

from pathlib import Path

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from wgpu_ep.errors import ModelError
from wgpu_ep.models.catalogue import open_checkpoint
from wgpu_ep.models.checkpoint import read_config
from wgpu_ep.models.store import Progress, silent
from wgpu_ep.models.tokenizer import SETTINGS_FILE, Tokenizer


class Chat:
    """A decoder's tokenizer, chat template and stop tokens."""

    def __init__(self, model: str | Path = "smollm2", *, progress: Progress = silent) -> None:
        self.checkpoint = open_checkpoint(model, progress)
        self.tokenizer = Tokenizer(self.checkpoint)
        self._settings = self.checkpoint.read(SETTINGS_FILE, read_config)
        stop = self.checkpoint.config.values.get("eos_token_id")
        self.stop_tokens: frozenset[int] = frozenset(
            [stop] if isinstance(stop, int) else stop or []
        )

    def prompt(self, message: str) -> list[int]:
        """The tokens of a user's message, up to where the assistant's reply begins.

        A model without a chat template simply continues the message.
        """
        template = self._settings.values.get("chat_template")
        if template is None:
            return self.tokenizer.encode(message)
        special_tokens = {
            key: token.get("content") if isinstance(token, dict) else token
            for key, token in self._settings.values.items()
            if key.endswith("_token")
        }
        # The template is code that came with the checkpoint, hence the sandbox.
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        try:
            text = environment.from_string(str(template)).render(
                messages=[{"role": "user", "content": message}],
                add_generation_prompt=True,
                **special_tokens,
            )
        except jinja2.TemplateError as error:
            raise ModelError(f"{self._settings.source}: chat_template failed: {error}") from error
        return self.tokenizer.encode(text, add_special_tokens=False)
