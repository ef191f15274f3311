from dataclasses import dataclass

# A folder is finished under the rules that it was begun with. In revision 1, which release 1.0 wrote, BOS and EOS are
# added only on request, special tokens in the text are recognised, an hf: data set of text files loses its line
# breaks, and an input may be named twice.
REVISION = 2
# What the records of revision 1 leave unsaid.
FIRST_REVISION = {"revision": 1, "special_tokens": True}


@dataclass(frozen=True)
class Settings:
    """All that decides the prepared bytes, but for the content of the inputs."""

    inputs: str
    val_files: str | None
    format: str | None
    field: str | None
    documents: str
    tokenizer: str | None
    vocab: int
    bos: int | None
    eos: int | None
    shuffle: int | None
    val_share: float | None
    val_tokens: int
    tokens: int | None
    special_tokens: bool
    revision: int

    @property
    def bits(self) -> int:
        return 16 if self.vocab <= 1 << 16 else 32

    @property
    def width(self) -> int:
        """Bytes for each id."""
        return self.bits // 8
