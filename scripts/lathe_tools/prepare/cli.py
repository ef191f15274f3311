import sys
from argparse import Namespace
from collections.abc import Sequence

from ..errors import BadInput, StoppedError
from ..owner import owning
from . import flaws, hub, signals
from .arguments import DEFAULT_DOCUMENTS, DEFAULT_VAL_SHARE, make_parser
from .build import Build
from .columns import Column
from .encode import Encoder
from .folder import Folder, Manifest, revision_of
from .inputs import Reader, describe, first_rows_of_ids, refuse_repeats
from .marks import Marks
from .settings import Settings
from .source import Source
from .tokenizer import Tokenizer
from .tokenizer_config import read_config


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        with signals.stopping_at_once():
            _prepare(arguments)
    except StoppedError:
        print("lathe prepare: stopped; the same command resumes", file=sys.stderr)
        return signals.STOPPED
    except (BadInput, OSError) as error:
        print(f"lathe prepare: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    return 0


def _prepare(arguments: Namespace) -> None:
    if arguments.out.exists() and not arguments.out.is_dir():
        raise BadInput(f"--out {arguments.out} is not a folder")
    tokenizer = None if arguments.tokenizer is None else Tokenizer(arguments.tokenizer)
    revision = revision_of(arguments.out)
    config = read_config(tokenizer.source) if tokenizer and revision > 1 else None
    vocab = tokenizer.vocab if tokenizer else arguments.vocab
    column = Column(arguments.field, vocab, takes_text=tokenizer is not None)
    reader = Reader(arguments.format, arguments.documents or DEFAULT_DOCUMENTS, column, revision)
    validation, training = reader.sources(arguments.val_files or []), reader.sources(arguments.inputs)
    if revision > 1:
        refuse_repeats(training, validation)
    _refuse_idle_options(arguments, [*validation, *training])
    by_default = config is not None and None in (arguments.bos, arguments.eos)
    marks = Marks(tokenizer, config, vocab, first_rows_of_ids(training) if by_default else None)
    settings = Settings(
        inputs=describe(training),
        val_files=describe(validation) if validation else None,
        format=reader.format,
        field=column.field,
        documents=reader.documents,
        tokenizer=tokenizer.sha256 if tokenizer else None,
        vocab=vocab,
        bos=marks.id_of("bos", arguments.bos),
        eos=marks.id_of("eos", arguments.eos),
        shuffle=arguments.shuffle,
        val_share=None if validation else arguments.val_share or DEFAULT_VAL_SHARE,
        val_tokens=arguments.val_tokens,
        tokens=arguments.tokens,
        special_tokens=arguments.special_tokens or revision == 1,
        revision=revision,
    )

    folder = Folder(arguments.out, settings, [*validation, *training], tokenizer, config)
    headline = "is already prepared; nothing to do"
    manifest = folder.finished()
    if manifest is None or folder.has_leftovers():
        folder.path.mkdir(parents=True, exist_ok=True)
        with owning(folder.path) as check_owner:
            if manifest := folder.finished():  # also where another process has just finished
                folder.delete_work()
            else:
                build = Build(folder, settings, check_owner)
                with signals.stopping_on_request() as stop:
                    manifest = build.run(validation, training, Encoder(settings, tokenizer), arguments.threads, stop)
                headline = "is prepared"
    print(f"{folder.path} {headline}")
    _summarize(manifest, settings)


def _refuse_idle_options(arguments: Namespace, sources: Sequence[Source]) -> None:
    formats = {source.format for source in sources}
    if arguments.documents is not None and formats.isdisjoint(["text", hub.TEXT_FILES]):
        raise BadInput("--documents cuts plain text, and no input is plain text")
    if arguments.field is not None and formats == {"text"}:
        raise BadInput("--field picks from records, and every input is plain text")
    if arguments.special_tokens and arguments.tokenizer is None:
        raise BadInput("--special-tokens is for text, and the inputs of --vocab hold ids")
    if arguments.format is not None and formats <= {hub.TABLES, hub.TEXT_FILES}:
        raise BadInput("--format is for files, and every input is a data set")


def _summarize(manifest: Manifest, settings: Settings) -> None:
    ids = {"BOS": settings.bos, "EOS": settings.eos}
    marks = "".join(f", no {name} added" if mark is None else f", {name} {mark}" for name, mark in ids.items())
    print(f"  vocabulary {settings.vocab:,}, {settings.bits}-bit ids{marks}")
    splits = manifest["splits"]
    for name, flag, limit in (("train", "--tokens", settings.tokens), ("val", "--val-tokens", settings.val_tokens)):
        split = splits[name]
        ending = f", ended by {flag}" if split["tokens"] == limit else ""
        print(f"  {split['file']}: {split['tokens']:,} tokens in {split['documents']:,} documents{ending}")
    warnings = flaws.described(manifest.get("flaws", {}))
    if settings.tokens is not None and splits["train"]["tokens"] < settings.tokens:
        warnings.append(f"the inputs ran out before --tokens {settings.tokens:,}")
    if settings.revision == 1:
        warnings.append(
            "Lathe 1.0 began this folder, so it keeps that release's rules: BOS and EOS only on request, special "
            "tokens recognised in the text, and no line breaks in an hf: set of text files. A new folder gets today's"
        )
    for warning in warnings:
        print(f"lathe prepare: warning: {warning}", file=sys.stderr)
