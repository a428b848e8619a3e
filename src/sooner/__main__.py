"""`python -m sooner` is the `sooner` command."""

from sooner.cli.main import main

main()
