from mechicl.cli.attention import main
from mechicl.cli.command import run

if __name__ == "__main__":
    run(main)
