"""Exit codes, and what the command line loads."""

import re
import subprocess
import sys
from importlib import metadata

import pytest
from helpers import ROOT, cli

from maskwright.cli import main


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("train nowhere --out OUT", "does not exist"),
        ("train DATA", "--out"),
        ("train DATA --out OUT --time 5", "90s"),
        ("train DATA --out OUT --time 5m --steps 3", "only one"),
        ("train DATA --out OUT --steps 1 --model big", "tiny"),
        ("train DATA --out OUT --steps 1 --set speed=9", "choices"),
        ("train DATA --out OUT --steps 1 --device abacus", "cuda"),
        ("train DATA --out OUT --steps 1 --seed -1", "seed"),
        ("train DATA --out OUT --epochs 3", "--help"),
        ("check DATA --masks nothing", "matches no file"),
        ("evaluate DATA", "not a run"),
        ("evaluate RUN --split holdout", "train, val, test"),
        ("predict RUN nowhere.png --out OUT", "does not exist"),
    ],
)
def test_a_mistake_gets_exit_code_2_and_a_remedy(trained, tmp_path, capsys, arguments, remedy):
    places = {"DATA": trained[0], "RUN": trained[1], "OUT": tmp_path / "out"}
    code, result, said = cli(capsys, *(places.get(word, word) for word in arguments.split()))
    assert code == 2
    assert remedy in said
    assert remedy in result["error"]
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_help_and_check_load_no_torch(trained):
    program = f"import sys; from maskwright.cli import main; assert main(['check', {str(trained[0])!r}]) == 0"
    subprocess.run([sys.executable, "-c", f"{program}; assert 'torch' not in sys.modules"], check=True)


def test_report_loads_no_torch(trained, tmp_path):
    program = "import sys, maskwright; maskwright.report(sys.argv[1], out=sys.argv[2]); print('torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", program, trained[1], tmp_path / "report.html"], text=True)
    assert printed.strip() == "False"


def test_the_version_is_the_changelogs_latest_and_the_installed_one(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    latest = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[1]
    assert capsys.readouterr().out == f"maskwright {latest}\n" == f"maskwright {metadata.version('maskwright')}\n"
