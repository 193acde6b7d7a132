"""Reads and writes the stores as another team would: not through freshrank, and on HDFS by another protocol."""

import os
from urllib.parse import quote

import httpx
from pyarrow import fs

from tests.cluster.servers import HDFS, WEBHDFS


def _s3():
    return fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"])


def _webhdfs(method, url, operation, **options):
    address = f"{WEBHDFS}{quote(url.removeprefix(HDFS))}?user.name=root&op={operation}"
    return httpx.request(method, address, follow_redirects=True, trust_env=False, timeout=60, **options)


def put(url, content):
    if url.startswith(HDFS):
        _webhdfs("PUT", url, "CREATE&overwrite=true", content=content).raise_for_status()
    else:
        with _s3().open_output_stream(url.removeprefix("s3://"), compression=None) as file:
            file.write(content)


def get(url):
    if url.startswith(HDFS):
        return _webhdfs("GET", url, "OPEN").raise_for_status().content
    return _s3().open_input_file(url.removeprefix("s3://")).read()


def names(url):
    """Of all the files below it."""
    if not url.startswith(HDFS):
        found = _s3().get_file_info(fs.FileSelector(url.removeprefix("s3://"), allow_not_found=True, recursive=True))
        return sorted(f"s3://{info.path}" for info in found if info.is_file)
    entries = _webhdfs("GET", url, "LISTSTATUS").json().get("FileStatuses", {}).get("FileStatus", [])
    below = ((f"{url}/{entry['pathSuffix']}", entry["type"]) for entry in entries)
    return sorted(name for path, kind in below for name in ([path] if kind == "FILE" else names(path)))


def put_folder(folder, url):
    """Markers go last, as a job writes them."""
    files = (path for path in folder.rglob("*") if path.is_file())
    for path in sorted(files, key=lambda path: path.name == "_SUCCESS"):
        put(f"{url}/{path.relative_to(folder)}", path.read_bytes())
