"""Stand-ins for the images, since none can be built or pulled without a Docker engine or a registry.

They are nearly empty. The node mounts the system's programs and the checkout into every container, read-only.
"""

import hashlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAUSE, FRESHRANK, SERVING = "tests.invalid/pause:1", "tests.invalid/freshrank:1", "tests.invalid/serving:1"
# The embedded server, behind the flags of TensorFlow Serving.
MODEL_SERVER = """#!/opt/venv/bin/python
import socket, sys
from pathlib import Path
from freshrank_jobs.server.main import serve
flags = dict(flag.split("=") for flag in sys.argv[1:])
(listener := socket.socket()).bind(("", int(flags["--rest_api_port"])))
serve(Path(flags["--model_config_file"]), listener)
"""
# The environment has been moved, so its scripts name a Python that is not there.
SCRIPT = '#!/bin/sh\nexec /opt/venv/bin/python "/opt/venv/bin/${0##*/}" "$@"\n'
SOURCES = ":".join(f"/opt/freshrank/{folder}" for folder in ("include", "models", "jobs", "plugins", "client"))


def runtime_spec():
    spec = json.loads(subprocess.check_output(["ctr", "oci", "spec"]))
    del spec["process"]["rlimits"]
    java = Path(shutil.which("java")).resolve().parents[1]
    folders = {Path("/usr"), Path("/etc/alternatives"), *Path("/etc").glob("java*"), java, Path(sys.base_prefix)}
    places = {folder: folder for folder in sorted(folders)} | {"/opt/freshrank": ROOT, "/opt/venv": sys.prefix}
    for inside, outside in places.items():
        spec["mounts"].append({"destination": str(inside), "source": str(outside), "options": ["rbind", "ro"]})
    return spec


def load(folder):
    java = Path(shutil.which("java")).resolve().parent
    variables = [f"PATH=/stand-ins:/opt/venv/bin:{java}:/usr/bin", f"PYTHONPATH={SOURCES}"]
    system = {name: Path("usr", name) for name in ("bin", "lib", "lib64")}
    system["etc/passwd"] = b"airflow:x:50000:0::/home/airflow:/bin/bash\n"
    system |= {f"stand-ins/{name}": SCRIPT.encode() for name in ("freshrank", "find_spark_home.py")}
    entry = {"Env": variables, "User": "50000", "Entrypoint": ["/opt/freshrank/docker/entrypoint.sh"]}
    images = {
        PAUSE: ({"busybox": Path("/bin/busybox").read_bytes()}, {"Entrypoint": ["/busybox", "sleep", "9999999"]}),
        FRESHRANK: (system, entry),
        SERVING: (system | {"stand-ins/tensorflow_model_server": MODEL_SERVER.encode()}, {"Env": variables}),
    }
    for name, (files, settings) in images.items():
        layer = _tar(files)
        layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
        machine = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
        config = {"architecture": machine, "os": "linux", "config": settings, "rootfs": layers}
        manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
        described = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
        (folder / "image.tar").write_bytes(_tar(described | {"layer.tar": layer}))
        subprocess.run(
            ["ctr", "-n", "k8s.io", "images", "import", folder / "image.tar"], check=True, capture_output=True
        )


def _tar(files):
    """A path stands for a symbolic link."""
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, body in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(body, Path):
                entry.type, entry.linkname, body = tarfile.SYMTYPE, str(body), b""
            entry.mode, entry.size = 0o755, len(body)
            archive.addfile(entry, io.BytesIO(body))
    return content.getvalue()
