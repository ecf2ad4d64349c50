import pytest

from condor_gpu_monitor.common.inputs.encoding import decoded


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["Model,PerHour\n*,1\n", "Model,PerHour\n*,€1\n", "Model;Rate\r\n*;1\xa0£\r\n", "Why\ndéjà “vu”\n"],
)
def test_a_short_sheet_reads_the_same_in_each_encoding(text, encoding):
    assert str(decoded(text.encode(encoding))) == text


def test_binary_data_is_not_text():
    assert decoded(b"\0\0\0\0\xff\x81" * 9) is None
