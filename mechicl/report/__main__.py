from mechicl.cli.command import run
from mechicl.cli.report import main

if __name__ == "__main__":
    run(main)
