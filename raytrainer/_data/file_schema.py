"""Merges the schemas of several files into one, and adds the columns of `key=value` partition folders."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import unquote

import pyarrow as pa

from raytrainer._core.errors import DataError
from raytrainer._data import labels
from raytrainer._data.formats.base import DataFile
from raytrainer._data.options import Options
from raytrainer._data.training_schema import TrainingSchema
from raytrainer._data.value_types import TEXT, is_time, type_name

log = logging.getLogger(__name__)


def partition_values(files: Sequence[DataFile], as_text: Collection[str]) -> list[dict[str, pa.Scalar]]:
    """Returns the values in each file's `key=value` folders. A key is an integer if all its values are."""
    found = [
        {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, value in re.findall(r"([^/=]+)=([^/]*)/", file.entry.relative)
            if unquote(key) not in file.schema.names
        }
        for file in files
    ]
    texts = {
        key for each in found for key, value in each.items() if not re.fullmatch(r"-?\d{1,18}", value or "0")
    }
    kinds = {
        key: pa.string() if key in texts or key in as_text else pa.int64() for each in found for key in each
    }
    return [
        {
            key: pa.scalar(value if kinds[key] == pa.string() else value and int(value), kinds[key])
            for key, value in each.items()
        }
        for each in found
    ]


def common_schema(
    files: Sequence[DataFile], partitions: Sequence[Mapping[str, pa.Scalar]], options: Options
) -> pa.Schema:
    """Returns the schema that all files can be cast to, and raises if there is none."""
    common = pa.schema([])
    for file, constants in zip(files, partitions, strict=True):
        schema = _chosen_columns(
            file, [*file.schema, *(pa.field(k, v.type) for k, v in constants.items())], options
        )
        if common.names and set(schema.names) != set(common.names):
            raise DataError(
                f"{file.entry} has the columns {schema.names}, but {files[0].entry} has {common.names}. "
                "Give all files the same columns, or choose some with rt.Files(columns=...)."
            )
        try:
            common = pa.unify_schemas([common, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(
                f"{file.entry} clashes with the files before it: {error}. Give each column one type, or state it "
                "with rt.Files(types=...)."
            ) from None
    if files and options.columns and options.types:
        _warn_of_unknown_types(files[0], partitions[0], options)
    return common


def _warn_of_unknown_types(file: DataFile, partition: Collection[str], options: Options) -> None:
    """Warns if `types` names a column that the file lacks.

    It isn't an error, since splits may share their `types` while only one of them has the label.
    """
    known = {*file.schema.names, *file.unread, *partition}
    if unknown := [name for name in options.types if name not in known]:
        log.warning("rt.Files(types=...) names %s, which %s lacks. Check the spelling.", unknown, file.entry)


def match_training_types(schema: pa.Schema, options: Options, training: TrainingSchema) -> pa.Schema:
    """Returns the schema with the conversions that make it match the training data.

    Text becomes dates or times where training had those. Conversions to or from text that the training files
    stated in `types` are repeated.
    """
    fields = []
    for field in schema:
        usual, own = training.types.get(field.name), type_name(field.type)
        if (
            usual
            and own
            and own != usual
            and field.name not in options.types
            and not pa.types.is_nested(field.type)
        ):
            was_converted = field.name in training.stated and TEXT in (own, usual)
            if was_converted or (own == TEXT and is_time(usual)):
                # A type that has no alias can't be rebuilt from its name, so the user must state it.
                with suppress(ValueError):
                    field = field.with_type(pa.type_for_alias(usual))
        fields.append(field)
    return pa.schema(fields)


def training_schema_of(files: Sequence[DataFile], schema: pa.Schema, options: Options) -> TrainingSchema:
    """Returns what other splits need to know in order to be read like these files."""
    wanted = set(schema.names) - set(options.types)
    named = [(str(file.entry), labels.names_in_schema(file.schema)) for file in files]
    named = [(path, {column: names[column] for column in names if column in wanted}) for path, names in named]
    empty = set(schema.names).intersection(*(file.empty_columns for file in files))
    kinds = {field.name: type_name(field.type) for field in schema if field.name not in empty}
    return replace(
        files[0].training_schema if files else TrainingSchema(),
        labels=labels.merged(named),
        types={name: kind for name, kind in kinds.items() if kind},
        stated=list(options.types),
        missing=options.missing,
    )


def _chosen_columns(file: DataFile, fields: list[pa.Field], options: Options) -> pa.Schema:
    names = [each.name for each in fields]
    if len(set(names)) < len(names):
        raise DataError(f"{file.entry} has two columns of one name, among {names}. Rename one.")
    read = set(names)
    if lacking := [name for name in options.columns or options.types if name not in read]:
        held = [*names, *file.unread]
        raise DataError(f"rt.Files names the column {lacking[0]!r}, but {file.entry} has only these: {held}.")
    kinds = {each.name: _plain_type(each.type) for each in fields} | dict(options.types)
    return pa.schema({name: kinds[name] for name in options.columns or names})


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """Replaces dictionary types with their value types, and view types, which lack `take`, with plain ones."""
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind
