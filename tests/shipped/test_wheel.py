import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path


def test_the_wheel_carries_the_checkpoints_and_works_elsewhere(tmp_path, command):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist"]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        assert 30e6 < sum(file.file_size for file in wheel.infolist() if "/checkpoints/" in file.filename) <= 40e6
        assert "mechicl/page/report.html" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = [sys.executable, "-c", "from mechicl.shipped import SHIPPED; print(SHIPPED)"]
    assert subprocess.check_output(where, cwd=tmp_path, env=installed, text=True).startswith(str(tmp_path))
    done = command("patch", "--layer", 1, "--episodes", 16, "--json", env=installed)
    assert json.loads(done.stdout)["result"]["baselines"]["clean"] > 1
