import pytest

from freshrank.errors import InputError, PermanentError
from freshrank.settings import load_settings
from freshrank.state.runs import Registration
from freshrank.storage.files import staged_file, staged_folder


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "file").write_text("old")

    def write_half():
        with staged_file(tmp_path / "file") as attempt:
            attempt.write_text("ne")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_first_folder_to_be_published_stands(tmp_path):
    with staged_folder(tmp_path / "out") as slow:
        (slow / "by").write_text("slow")
        assert not (tmp_path / "out").exists()
        with staged_folder(tmp_path / "out") as fast:
            (fast / "by").write_text("fast")
    assert [path.read_text() for path in tmp_path.glob("*/by")] == ["fast"]


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format": 2, "new": 1}', "in format 2.*Upgrade"), ('{"format": 1, "ver', "damaged"), ("[]", "damaged")],
)
def test_a_newer_or_damaged_document_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "doc.json").write_text(content)
    with pytest.raises(PermanentError, match=rf"doc\.json is {message}"):
        Registration.read(tmp_path / "doc.json")


def test_storage_is_under_the_home_unless_it_is_set(monkeypatch, tmp_path):
    monkeypatch.setenv("FRESHRANK_HOME", str(tmp_path))
    assert load_settings().storage == tmp_path / "storage"
    monkeypatch.setenv("FRESHRANK_STORAGE", str(tmp_path / "big"))
    assert load_settings().storage == tmp_path / "big"


@pytest.mark.parametrize("value", ["{gpu", "[1]"])
def test_a_wrong_setting_is_named(monkeypatch, value):
    monkeypatch.setenv("FRESHRANK_TRAIN_EXECUTOR_CONFIG", value)
    with pytest.raises(InputError, match="FRESHRANK_TRAIN_EXECUTOR_CONFIG"):
        load_settings()
