"""One module for each group of commands; `reach_cli.main` lists them."""
