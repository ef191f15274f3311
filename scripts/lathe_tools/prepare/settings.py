from dataclasses import dataclass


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

    @property
    def bits(self) -> int:
        return 16 if self.vocab <= 1 << 16 else 32

    @property
    def width(self) -> int:
        """Bytes for each id."""
        return self.bits // 8
