from mechicl.cli.command import run
from mechicl.studies.copying.command import main

if __name__ == "__main__":
    run(main)
