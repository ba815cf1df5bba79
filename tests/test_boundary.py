import subprocess
import sys


def imported_by(code):
    probe = f"{code}; import sys; print(*sys.modules)"
    return set(
        subprocess.run(
            [sys.executable, "-c", probe], capture_output=True, text=True, check=True
        ).stdout.split()
    )


def test_the_command_line_starts_without_heavy_libraries():
    assert not imported_by("import pipelines.cli") & {"torch", "ray", "mlflow", "numpy", "pydantic"}


def test_a_cached_run_needs_neither_torch_nor_ray():
    modules = imported_by("import pipelines.workflow")
    assert "mlflow" in modules
    assert not modules & {"torch", "ray"}
