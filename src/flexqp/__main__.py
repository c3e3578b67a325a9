"""`python -m flexqp` is the `flexqp` command."""

from flexqp.cli import app

if __name__ == "__main__":
    app(prog_name="flexqp")
