"""A release on the Hub. Nothing is sent until the repo's settings have been read back."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.utils import HFValidationError, httpx, validate_repo_id

from .. import __version__
from ..errors import InputError
from ..folders import scratch_folder
from .card import Access
from .checkpoint import Checkpoint
from .export import ALLOWED, export, files_of


@dataclass
class Release:
    """`sizes` has the bytes of each file. Of the repo's earlier files, `removed` are gone and `kept` are not ours."""

    sizes: dict[str, int]
    place: str
    removed: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()

    @classmethod
    def of(cls, folder: Path, place: str) -> "Release":
        return cls({name: file.stat().st_size for name, file in files_of(folder).items()}, place)


def publish_to_hub(
    checkpoint: Checkpoint, repo: str, public: bool = False, terms_allow_hub: bool = False, dry_run: bool = False
) -> Release:
    """Send the checkpoint in one commit, so that an interrupted upload changes no file. A dry run asks no server."""
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(f"{error} Write the repo as USER/NAME.") from None
    _require_permission(checkpoint, public, terms_allow_hub)
    with scratch_folder(Path(gettempdir())) as scratch:
        export(checkpoint, scratch, Access(repo, is_gated=not public, is_stated=not checkpoint.is_open))
        release = Release.of(scratch, repo)
        if not dry_run:
            try:
                _send(HfApi(), files_of(scratch), release, public)
            except (OSError, ValueError, RuntimeError, httpx.HTTPError) as error:
                raise InputError(f"Publishing to {repo} stopped, and can be run again. {error}") from None
    return release


def _require_permission(checkpoint: Checkpoint, public: bool, terms_allow_hub: bool) -> None:
    if checkpoint.is_open:
        return
    sources = " and ".join(origin.title for origin in checkpoint.origins)
    facts = f"This model was shaped by {sources}, and its terms are {checkpoint.terms}."
    if public:
        raise InputError(f"{facts} Only a model of simulated or open data can be made public.")
    if not terms_allow_hub:
        raise InputError(
            f"{facts} PhysioNet asks that a model of MIMIC be shared through PhysioNet: --physionet DIR writes the "
            "bundle. If the data's terms allow a private, gated repo on the Hub, state so with --terms-allow-hub."
        )


def _send(api: HfApi, files: dict[str, Path], release: Release, public: bool) -> None:
    url = api.create_repo(release.place, private=not public, exist_ok=True)
    repo, release.place = url.repo_id, str(url)
    (_confirm_public if public else _gate)(api, repo)
    earlier = sorted(set(api.list_repo_files(repo)) - {*files, ".gitattributes"})
    release.removed = tuple(filter(ALLOWED.fullmatch, earlier))
    release.kept = tuple(name for name in earlier if name not in release.removed)
    additions = [CommitOperationAdd(name, file) for name, file in files.items()]
    deletions = [CommitOperationDelete(name) for name in release.removed]
    api.create_commit(repo, [*additions, *deletions], commit_message=f"Publish with transformers_gloc {__version__}")


def _gate(api: HfApi, repo: str) -> None:
    if api.model_info(repo).private is not True:
        raise InputError(f"{repo} is an open repo, so nothing was sent. Give a new or private one.")
    api.update_repo_settings(repo, gated="manual")
    settings = api.model_info(repo)
    if settings.private is not True or settings.gated != "manual":
        raise InputError(f"The Hub did not confirm that {repo} is private and gated, so nothing was sent.")


def _confirm_public(api: HfApi, repo: str) -> None:
    if api.model_info(repo).private is not False:
        raise InputError(
            f"{repo} is private, and opening it would open its history too. Nothing was sent. Give a new repo."
        )
