import pytest

from ritorno.system.errors import DataError
from tests.data.corpora import batches, sequences, write, write_hdf, write_lines


def joined(left, right, **options):
    data_map = {"data": ("left", "data"), "classes": ("right", "data")}
    return {"class": "MetaDataset", "datasets": {"left": left, "right": right}, "data_map": data_map, **options}


def numbered(path, tags):
    """Each sequence holds its own place in the file."""
    return {"class": "HDFDataset", "files": [write_hdf(path, list(tags), data=[[row] for row in range(len(tags))])]}


def text(path, content, **options):
    vocab = {"labels": ["a", "b"], "unknown_label": None}
    return {"class": "LmDataset", "corpus_file": write(path, content), "orth_vocab": vocab, **options}


def test_parts_are_matched_by_tag_also_when_nested(tmp_path):
    left, right = numbered(tmp_path / "left", "abc"), numbered(tmp_path / "right", "cxab")
    assert sequences(joined(left, right), "classes") == {"a": [2], "b": [3], "c": [0]}
    nested = joined(numbered(tmp_path / "outer", "ca"), joined(left, right), seq_ordering="sorted")
    assert sequences(nested, "classes") == {"c": [2], "a": [0]}


def test_equal_lists_are_paired_in_place_even_if_tags_repeat(tmp_path):
    [batch] = batches(joined(numbered(tmp_path / "left", "aab"), numbered(tmp_path / "right", "aab")))
    assert batch.arrays["data"].tolist() == batch.arrays["classes"].tolist() == [[0], [1], [2]]


def test_a_missing_sequence_is_an_error_unless_it_is_filtered_out(tmp_path):
    spec = joined(numbered(tmp_path / "left", "abc"), numbered(tmp_path / "right", "ca"))
    with pytest.raises(DataError, match="The part 'right' lacks 1 of the 3 sequences to join, such as 'b'"):
        batches(spec)
    assert list(sequences({**spec, "seq_list_filter_file": write_lines(tmp_path / "some", "ac")})) == ["a", "c"]


def test_texts_that_are_not_parallel(tmp_path, caplog):
    left = text(tmp_path / "left", "a\n\nb\n")
    batches(joined(left, text(tmp_path / "same", "b\n \na\n\n")))
    assert not caplog.text
    batches(joined(left, text(tmp_path / "shifted", "b\na\n\n")))
    assert "blank lines in other places" in caplog.text
    batches(joined(left, text(tmp_path / "longer", "a\nb\na\n")))
    assert "has 3 lines, but is joined with 2" in caplog.text
    with pytest.raises(DataError, match=r"lacks 1 of the 2 sequences to join, such as 'line-1'\. It has 1"):
        batches(joined(left, text(tmp_path / "shorter", "a\n")))


def test_an_invalid_line_takes_its_partner_along(tmp_path):
    spec = joined(
        text(tmp_path / "left", "a\na\nb\n"), text(tmp_path / "right", "b\n?\na\n", error_on_invalid_seq=False)
    )
    assert sequences(spec) == {"line-0": [0], "line-2": [1]}


def test_a_seq_list_must_agree_with_the_controlling_part(tmp_path):
    spec = joined(
        numbered(tmp_path / "left", "ab"), numbered(tmp_path / "right", "xy"), seq_order_control_dataset="left"
    )
    lists = {"left": write_lines(tmp_path / "1", "ab"), "right": write_lines(tmp_path / "2", "yx")}
    assert sequences({**spec, "seq_list_file": lists}, "classes") == {"a": [1], "b": [0]}
    with pytest.raises(DataError, match="must list the sequences of 'left' in their order"):
        batches({**spec, "seq_list_file": {**lists, "left": write_lines(tmp_path / "3", "ba")}})
    with pytest.raises(DataError, match="same number of tags for each part"):
        batches({**spec, "seq_list_file": {"left": lists["left"]}})
