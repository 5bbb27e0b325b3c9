"""Runs the command line as `python -m fairgrid`."""

from fairgrid.cli import main

if __name__ == "__main__":
    main(prog_name="fairgrid")
