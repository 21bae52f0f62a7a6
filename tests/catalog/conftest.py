import pytest

from gradcheck.catalog import read_cases


@pytest.fixture
def read(tmp_path):
    """The cases of a file that holds one `[[case]]` named `c` with this body."""

    def read(body, head="", name="Op.toml"):
        path = tmp_path / name
        path.write_text(f'{head}\n[[case]]\nname = "c"\n{body}\n', encoding="utf-8")
        return read_cases(path)

    return read
