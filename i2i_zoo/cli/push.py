"""Upload a checkpoint's generators to the Hugging Face hub, with a generated model card."""

import argparse
import tempfile
from pathlib import Path

from i2i_zoo.cli.options import add_checkpoint_argument, add_imports_argument, add_member_arguments
from i2i_zoo.cli.overwrite_option import add_overwrite_argument
from i2i_zoo.utils.overwriting import compute_digest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    add_checkpoint_argument(parser)
    parser.add_argument("repository", metavar="hf://OWNER/NAME", help="it is created if it does not exist")
    parser.add_argument("--public", action="store_true", help="create a public repository (default: private)")
    parser.add_argument("--license", metavar="ID", help="the license of the weights, such as apache-2.0")
    parser.add_argument("--dry-run", action="store_true", help="print the model card, and upload nothing")
    add_member_arguments(parser)
    add_imports_argument(parser)
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    from i2i_zoo.analysis.model_card import create_model_card, find_checkpoint_results
    from i2i_zoo.analysis.tables import read_comment_digest
    from i2i_zoo.checkpoint.format import open_checkpoint, read_checkpoint
    from i2i_zoo.checkpoint.hub import CARD_NAME, WEIGHTS_NAME, parse_repository_id, upload_model
    from i2i_zoo.engine.config import import_modules
    from i2i_zoo.inference.export import export_generators

    repository_id = parse_repository_id(args.repository)
    import_modules(args.imports)
    path, saved = open_checkpoint(args.checkpoint)
    digest = compute_digest([path])
    # A run's scores are those of all its members, and of the direction AtoB unless they name another.
    results = find_checkpoint_results(path, saved["meta"]) if args.member is None else []
    results = [result for result in results if args.direction in (None, result.protocol.direction)]

    def may_replace(card_path: Path | None) -> bool:
        return args.overwrite or (card_path is not None and read_comment_digest(card_path) == digest)

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        export_generators(saved, directory / WEIGHTS_NAME, args.member, args.direction, digest)
        exported = read_checkpoint(directory / WEIGHTS_NAME)
        card = create_model_card(repository_id, exported, saved["meta"], results, args.license)
        if args.dry_run:
            print(card, end="")
            return 0
        (directory / CARD_NAME).write_text(card, encoding="utf-8")
        url, is_public = upload_model(repository_id, directory, args.public, may_replace)
    print(f"Uploaded {path} to {url}, which is {'public' if is_public else 'private'}.")
    if args.public and not is_public:
        print("--public applies only to a new repository. Change this one's visibility in its settings.")
    return 0
