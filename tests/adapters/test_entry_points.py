"""The plugins' entry points, in an environment with neither server."""

import subprocess
import sys
from importlib import metadata

import pytest

from symmcomm._integrations.servers.host import changed_hook, unknown_gpus
from symmcomm._integrations.vllm import plugin as vllm_plugin

GROUPS = {"vllm": "vllm.platform_plugins", "sglang": "sglang.srt.plugins"}


def test_without_the_variable_they_do_and_import_nothing(monkeypatch):
    for package in GROUPS:
        monkeypatch.setenv(f"SYMMCOMM_{package.upper()}", "0")
    script = f"""
import sys
from importlib.metadata import entry_points
for group in {list(GROUPS.values())}:
    assert entry_points(group=group)["symmcomm"].load()() is None
assert not {{"torch", "triton", "cuda", "symmcomm._C"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("package", "version", "reason"),
    [
        ("vllm", "0.36.0", "it knows vllm 0.35.x, and this is 0.36.0"),
        ("vllm", "0.350.1", "this is 0.350.1"),
        ("vllm", "0.35.2", "the hook vllm.platforms.cuda:CudaPlatform"),
        ("sglang", "0.5.9", "it knows sglang 1.0.x, and this is 0.5.9"),
        ("sglang", "1.0.1.post1", "the hook sglang.srt.plugins"),
    ],
)
def test_an_unknown_version_or_a_missing_hook_is_one_line(
    package, version, reason, tmp_path, monkeypatch, caplog, request
):
    record = tmp_path / f"{package}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    (tmp_path / f"{package}.py").write_text("raise ImportError('nothing here')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(f"SYMMCOMM_{package.upper()}", "1")
    request.addfinalizer(vllm_plugin.platform.cache_clear)

    assert metadata.entry_points(group=GROUPS[package])["symmcomm"].load()() is None
    [line] = caplog.records
    assert (line.name, line.levelname) == (f"{package}.symmcomm", "WARNING")
    assert line.message.startswith("symmcomm is inactive: ") and reason in line.message


def test_only_a_cuda_build_of_torch_will_do(monkeypatch):
    monkeypatch.setattr("torch.version.cuda", None)
    assert "not built for CUDA" in unknown_gpus()
    monkeypatch.setattr("torch.version.cuda", "13.0")
    assert unknown_gpus() is None


def test_a_hook_is_checked_by_its_parameters():
    assert changed_hook({"json.dumps": ["obj", "indent"]}) is None
    assert changed_hook({"json.dumps": ["obj", "gone"]}).endswith("it has no parameter 'gone'")
    assert "json.gone cannot be loaded" in changed_hook({"json.dumps": [], "json.gone": []})
