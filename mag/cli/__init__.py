"""The `mag` command. Each command imports what it needs when it runs, so that `mag` starts fast."""


def main() -> None:
    from mag.cli.app import main  # not above: spawned workers import the entry point again

    main()
