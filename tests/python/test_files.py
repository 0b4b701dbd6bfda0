import pytest

from runtime.files import cache_dir, decode_text, read_text

TEXT = "café\nsecond line 你好\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_saved_forms_give_the_clean_text(encoding, newline):
    assert decode_text(TEXT.replace("\n", newline).encode(encoding), "prompt") == TEXT


@pytest.mark.parametrize("data", ["café".encode("latin-1"), b"GGUF\3\0\0\0"])
def test_ambiguous_bytes_are_refused(data):
    with pytest.raises(ValueError, match=r"prompt\.txt .*save it as UTF-8"):
        decode_text(data, "prompt.txt")


def test_missing_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.txt: No such file"):
        read_text(tmp_path / "absent.txt")


def test_cache_dir_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("RUNTIME_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_dir() == tmp_path / "hybrid-runtime"
    monkeypatch.setenv("RUNTIME_CACHE_DIR", str(tmp_path / "own"))
    assert cache_dir() == tmp_path / "own"
