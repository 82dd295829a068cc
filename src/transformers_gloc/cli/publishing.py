"""The command that releases a model."""

from pathlib import Path
from typing import Annotated

from rich.filesize import decimal
from typer import Argument, Option

from ..errors import InputError
from .options import console


def publish(
    model: Annotated[Path, Argument(help="A finished run, or a checkpoint's folder, of GLoC-EHR or H-BERT.")],
    hub: Annotated[str | None, Option(metavar="REPO", help="Upload to a private, gated repo.")] = None,
    physionet: Annotated[Path | None, Option(metavar="DIR", help="Write a bundle to submit to PhysioNet.")] = None,
    card: Annotated[Path | None, Option(metavar="FILE", help="Write the model card alone.")] = None,
    public: Annotated[bool, Option("--public", help="An open repo. For simulated or open data only.")] = False,
    terms_allow_hub: Annotated[
        bool, Option("--terms-allow-hub", help="You state that the data's terms allow a gated repo on the Hub.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the files, and send or write none.")] = False,
) -> None:
    """Release a model with its card: gated on the Hub, or as a bundle for PhysioNet."""
    if [hub, physionet, card].count(None) != 2:
        raise InputError("Give one of --hub REPO, --physionet DIR and --card FILE.")
    if (hub is None and (public or terms_allow_hub)) or (card and dry_run):
        raise InputError("--public and --terms-allow-hub go with --hub, and --dry-run with --hub or --physionet.")

    from ..hub.card import write_card
    from ..hub.checkpoint import find_checkpoint
    from ..hub.physionet import write_bundle
    from ..hub.repos import publish_to_hub

    def say(line: str) -> None:
        console.print(line, markup=False, emoji=False, soft_wrap=True)

    checkpoint = find_checkpoint(model)
    say(f"{checkpoint.title}. Terms: {checkpoint.terms}.")
    if checkpoint.run is None:
        say("It lies in no finished run of its own, so its card has no results.")
    if card:
        write_card(checkpoint, card)
        return say(f"Wrote {card}")
    if physionet:
        release, done = write_bundle(checkpoint, physionet, dry_run), "Wrote them to"
    else:
        release = publish_to_hub(checkpoint, str(hub), public, terms_allow_hub, dry_run)
        done = f"Published, {'public' if public else 'private and gated'}:"
    for name, size in release.sizes.items():
        say(f"{decimal(size):>12}  {name}")
    for what, names in (("Removed, from an earlier release", release.removed), ("Left in the repo", release.kept)):
        if names:
            say(f"{what}: {', '.join(names)}")
    say(f"{'A dry run. These files would go to' if dry_run else done} {release.place}")
