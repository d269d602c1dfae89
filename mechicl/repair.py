from mechicl.cli.command import run
from mechicl.studies.repair.command import main

if __name__ == "__main__":
    run(main)
