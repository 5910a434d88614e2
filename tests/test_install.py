"""The package as users install it, run outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[1]


def run(*command, cwd, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_export_and_generate_with_the_kernels(tmp_path, llama, origin):
    source, pip = tmp_path / "source", [sys.executable, "-m", "pip", "--quiet"]
    for name in ("optimum_neuron_nxd", "optimum"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        run(*pip, "wheel", "--no-deps", source, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
            run("git", *arguments, cwd=source)
        package = f"git+{source.as_uri()}"

    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(*pip, "--python", python, "install", "--no-deps", package, cwd=tmp_path)
    shutil.rmtree(source)
    # It borrows our dependencies. Our .pth files are not read that way, so it cannot see the checkout.
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    cli = [python, "-m", "optimum.commands.optimum_cli"]
    shapes = ["--backend", "cpu", "--sequence_length", 16]
    assert (
        "Matches transformers" in run(*cli, "export", "neuron", "-m", llama.folder, *shapes, "out", cwd=tmp_path).stderr
    )
    assert '"kernels": "on"' in next(tmp_path.glob("out/compiled/*/manifest.json")).read_text()
    said = run(
        python.with_name("optimum-nxd"), "generate", "out", "--raw", "-p", "Hi", "--max_new_tokens", 4, cwd=tmp_path
    )
    tokenizer = tiny.byte_tokenizer()
    expected = tokenizer.decode(llama.greedy(tokenizer.encode("Hi"), 4)[2:], skip_special_tokens=True)
    assert said.stdout.split() == expected.split()
