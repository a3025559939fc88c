"""List the components and the shipped configs, or one component's parameters."""

import argparse

from i2i_zoo.cli.options import add_imports_argument
from i2i_zoo.errors import check_choice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    parser.add_argument("name", nargs="?", help="a component, or a heading such as 'generators' or 'configs'")
    add_imports_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    from i2i_zoo.analysis import catalogue
    from i2i_zoo.checkpoint.pretrained import list_pretrained_checkpoints
    from i2i_zoo.engine.config import import_modules
    from i2i_zoo.engine.config_files import list_shipped_configs

    import_modules(args.imports)
    groups = catalogue.list_components()
    components = {name: component for group in groups.values() for name, component in group.items()}
    if (selected := components.get(args.name)) is not None:
        print(
            f"{args.name}: {catalogue.get_description(selected)}\n\nParameters:",
            *catalogue.format_parameters(selected),
            sep="\n  ",
        )
        return 0
    lines = {
        heading: [f"{name:28}{catalogue.get_summary(component)}" for name, component in group.items()]
        for heading, group in groups.items()
    } | dict(configs=list_shipped_configs(), pretrained=list(list_pretrained_checkpoints()))
    if args.name is not None:
        check_choice("component or heading", args.name, [*components, *lines])
    for heading in [args.name] if args.name else lines:
        print(heading, *lines[heading], sep="\n  ", end="\n\n")
    return 0
