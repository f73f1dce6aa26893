"""Finds the file of a named prompt set, downloading it once if it does not ship with the package."""

from pathlib import Path
from urllib.parse import urlsplit

from harness.errors import InputError, first_line
from harness.files.data_files import file_type_of
from harness.settings import PromptSettings

SHIPPED = {file.stem: file for file in Path(__file__).parent.glob("*.jsonl")}


def named_set(settings: PromptSettings) -> Path:
    if settings.url is None:
        if settings.name not in SHIPPED:
            raise InputError(f"The prompt set {settings.name} has no prompts.url. Use prompts.path=FILE.")
        return SHIPPED[settings.name]
    if settings.sha256 is None:
        raise InputError("prompts.url needs prompts.sha256, the hash of the file that it serves.")
    return download(settings.url, settings.sha256, "Give a copy by prompts.path=FILE")


def download(url: str, sha256: str, advice: str) -> Path:
    """Gives the file in the user's cache folder. It is downloaded once, and kept only if it has this hash."""
    import pooch

    pooch.get_logger().setLevel("WARNING")
    served = Path(urlsplit(url).path)
    suffix = Path(served.name.removesuffix(".gz")).suffix if file_type_of(served) else ".jsonl"
    target = Path(pooch.os_cache("harness")) / f"{sha256}{suffix}"
    try:
        return Path(pooch.retrieve(url, f"sha256:{sha256}", target.name, target.parent))
    except (OSError, ValueError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status:
            cause = f"HTTP {status}"
        elif isinstance(error, OSError):
            cause = type(error).__name__
        elif "hash of downloaded file" in str(error):
            cause = "what came is not the file: it has another hash"
        else:
            cause = first_line(error)
        raise InputError(f"{url} could not be downloaded ({cause}).\n{advice}, or save it as {target}") from error
