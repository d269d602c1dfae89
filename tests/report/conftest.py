import pytest

from mechicl.cli.report import main


@pytest.fixture(scope="session")
def report(tmp_path_factory):
    """Writes a checkpoint's page, on a machine without Omniglot unless ``cache`` has it."""

    def write(checkpoint, *flags, episodes=64, cache=None):
        folder = tmp_path_factory.mktemp("report")
        flags = ["--checkpoint", checkpoint, "--episodes", episodes, "--out", folder / "r.html", *flags]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MECHICL_CACHE", str(cache or folder / "cache"))
            main([*map(str, flags), "--device", "cpu"])
        assert not (folder / "cache").exists() and (folder / "r.html").stat().st_size < 15e6
        return folder / "r.html"

    return write
