"""The files of `fluxsched submit`: jobspecs or Kubernetes manifests, told apart by their content."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from fluxsched.formats.errors import FormatError
from fluxsched.formats.invisible import character_name, first_invisible
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.text import name_of, read_text
from fluxsched.importers.kubernetes import read_manifests
from fluxsched.importers.kubernetes.members import Submission
from fluxsched.importers.yaml_documents import MAX_TEXT, parse_documents


def is_manifest(document: Any) -> bool:
    return (
        isinstance(document, dict)
        and "kind" in document
        and ("apiVersion" in document or "resources" not in document)
    )


def _with_suspect(fault: FormatError, texts: list[tuple[Path | BinaryIO, str]]) -> str:
    """In YAML an invisible character can join two lines, so that the error shows somewhere else."""
    for source, text in texts if "(U+" not in str(fault) else ():
        if found := first_invisible(text):
            line = text.count("\n", 0, text.index(found)) + 1
            return f"{fault}; note that line {line} of {name_of(source)} has {character_name(found)}"
    return str(fault)


def read_submission(sources: Sequence[Path | BinaryIO]) -> Submission:
    """The jobs in these files. Manifests may refer to objects in any of them."""
    jobspecs, manifests, texts = [], [], []
    for source in sources:
        text = read_text(source, MAX_TEXT)
        texts.append((source, text))
        try:
            if not (documents := parse_documents(text)):
                raise FormatError("it is empty")
            for document in documents:
                if is_manifest(document):
                    manifests.append(document)
                elif isinstance(document, dict) and "resources" in document:
                    parse_jobspec(document)
                    jobspecs.append(document)
                else:
                    raise FormatError("it is neither a jobspec (with resources) nor a manifest (with a kind)")
        except FormatError as fault:
            raise FormatError(f"{name_of(source)}: {_with_suspect(fault, texts[-1:])}") from None
    try:
        submission = read_manifests(manifests) if manifests else Submission()
    except FormatError as fault:
        raise FormatError(_with_suspect(fault, texts)) from None
    submission.jobspecs[:0] = jobspecs
    submission.priorities = {at + len(jobspecs): value for at, value in submission.priorities.items()}
    return submission
