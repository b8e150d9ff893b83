import json

import pytest

from postroad.cli import json_input

A, B = '{"n": 1, "name": "Zoë"}', '{"n": 2, "price": 1.10}'
PRETTY = json.dumps(json.loads(A), indent=2, ensure_ascii=False)


@pytest.mark.parametrize(
    "data",
    [
        f"{A}\n{B}\n".encode(),
        f"{A}\r\n\r\n  \r\n{B}".encode("utf-8-sig"),
        f"{A}\r{B}\r".encode(),
        f"{A}\r\n{B}\r\n".encode("utf-16"),
        f"[\n{PRETTY},\n{B}\n]\n".encode(),
        f"{PRETTY}\n{B}\n".encode(),
        f"[{A}]\n".encode("utf-8-sig") + f"[]\n[{B}]".encode("utf-8-sig"),
    ],
    ids=["lines", "bom-crlf-blank", "cr", "utf-16", "array", "jq", "concatenated"],
)
def test_files_as_people_save_them_read_alike(data):
    found = [text for _, text in json_input.split(json_input.decode(data))]
    assert [json.loads(text) for text in found] == [json.loads(A), json.loads(B)]
    assert "1.10" in found[1]


@pytest.mark.parametrize(
    ("data", "told"),
    [
        (f'{A}\n{{"n": 2\n{A}\n'.encode(), "line 2, column 8"),
        (f"{A}\n{{'n': 2}}\n".encode(), "line 2, column 2: expecting property name"),
        (f'{A}\n{{"n": 2,\n'.encode(), "line 2"),
        (f"[{A},\n{A}\n{A}]".encode(), "line 3, column 1: expected ','"),
        (
            f'[{A},\n{{\n"n": oops}}]'.encode(),
            "line 3, column 6, in the value that starts on line 2",
        ),
        (f'{A}\n{{"n": NaN}}'.encode(), "line 2, column 1: NaN is not JSON"),
        (f'{A}\n{{"n": 1, "n": 2}}'.encode(), "line 2, column 1: the field 'n' is given twice"),
        (f"[{A},\n// two\n{A}]".encode(), "line 2, column 1: JSON has no comments"),
        (f"{A}\n7\n".encode(), "line 2: '7' is not a JSON object"),
        (f'{A}\n{{"n": "\\ud800"}}'.encode(), "line 2: "),
        (
            f"{A}\n{B}".replace("Zoë", "Z").encode() + b"\n\xe9",
            "line 3: the byte 0xe9 is not UTF-8",
        ),
        (f'{A}\n{{"m": 2}}'.encode(), "line 2: There is no 'n' field"),
        (f'{A}\n{{"n": {"[" * 300}{"]" * 300}}}'.encode(), "line 2: The payload of a.b nests"),
        (f'{A}\n{{"n": {"[" * 100_000}'.encode(), "line 2, column 1: it nests more than 200"),
    ],
    ids=range(14),
)
def test_a_broken_file_sends_nothing_and_names_the_place(cli, tmp_path, data, told):
    (tmp_path / "in.jsonl").write_bytes(data)
    done = cli("enqueue", "a.b", "--file", "in.jsonl", "--key", "n")
    assert done.returncode == 2
    assert done.stderr.startswith(f"Error: in.jsonl, {told}")
    assert json.loads(cli("queues", "--json").stdout) == []


def test_a_large_file_is_sent_whole(cli, cli_process):
    """It goes through a real pipe, which holds only a part of it at a time."""
    lines = "\n".join(f'{{"n": {n}}}' for n in range(12_345)).encode()
    done = cli_process("enqueue", "a.b", "--file", "-", stdin=lines)
    assert done.stdout == "Sent 12,345 messages to a.b.\n"
    assert json.loads(cli("queues", "--json").stdout)[0]["ready"] == 12_345
