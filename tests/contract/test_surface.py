"""Nothing that a release made public may go. A new name is added to `surface.txt` on purpose."""

import inspect
from pathlib import Path
from typing import get_args

import click

import ckptd
from ckptd import cli
from ckptd.config.daemon import Config
from ckptd.config.validate import key_paths


def commands(command, words):
    yield words
    yield from (f"{words} {flag}" for each in command.params for flag in each.opts if flag.startswith("-"))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{words} {name}")


def python_names():
    for name in ckptd.__all__:
        value = getattr(ckptd, name)
        yield f"ckptd.{name}"
        yield from (f"ckptd.{name}.{field}" for field in getattr(value, "__struct_fields__", ()))
        parameters = inspect.signature(value).parameters.values() if inspect.isfunction(value) else ()
        for position, each in enumerate(parameters):
            if each.kind is each.VAR_KEYWORD:
                (keywords,) = get_args(each.annotation)
                yield from (f"ckptd.{name}({key}: keyword)" for key in keywords.__annotations__)
                continue
            place = "keyword" if each.kind is each.KEYWORD_ONLY else position
            yield f"ckptd.{name}({each.name}: {place}{', required' if each.default is each.empty else ''})"


def surface():
    return [
        *commands(cli.ckptd, "ckptd"),
        *python_names(),
        *(f"config {'.'.join(path)}" for path in key_paths(Config)),
    ]


def test_the_public_surface_is_the_listed_one():
    assert set(surface()) == set(Path(__file__).with_name("surface.txt").read_text().splitlines())
