"""Finds, in XLA's dump of a program, the buffers that are overwritten before their last use."""

import re
from typing import NamedTuple


class Place(NamedTuple):
    computation: str
    line: int
    end: int  # of an asynchronous instruction's work


def overwrites(folder):
    """The names of a value, of an instruction that reads it, and of one that writes too soon."""

    def dumped(suffix):
        (file,) = folder.glob(f"*gpu_after_optimizations{suffix}.txt")
        return file.read_text()

    places, starts = _places(dumped(""))
    values = {}  # by number: what writes it, its allocation, and its bytes there
    for allocation, text in enumerate(dumped("-buffer-assignment").split("\nallocation ")):
        for number, name, size, offset in re.findall(
            r" value: <(\d+) ([\w.-]+).*size=(\d+),offset=(\d+)\): \w+\[\d", text
        ):
            values[number] = (
                starts.get(name, name),
                allocation,
                int(offset),
                int(offset) + int(size),
            )

    found = []
    for number, text in re.findall(
        r"^<(\d+) (.*?)(?=^<|\Z)", dumped("-buffer-assignment-values"), re.M | re.S
    ):
        if number not in values:
            continue
        name, allocation, first, last = values[number]
        for reader in re.findall(r"^  (\S+), operand", text, re.M):
            read, made = places[reader], places[name]
            since = made.end if made.computation == read.computation else -1
            found += [
                (name, reader, writer)
                for writer, other, begin, end in values.values()
                if (other == allocation and begin < last and first < end)
                and (writer not in (name, reader) and "done" not in reader and reader not in starts)
                and places[writer].computation == read.computation
                and since < places[writer].line < read.end
            ]
    return found


def _places(program):
    """Of each instruction. Also the async-start of each one that runs on another stream."""
    places, callers, computation = {}, {}, None
    for line, text in enumerate(program.splitlines()):
        if header := re.match(r"(?:ENTRY )?%(\S+) .*{$", text):
            computation = header[1]
        elif named := re.match(r" +(?:ROOT )?%(\S+) = ", text):
            at = -1 if " parameter(" in text else line
            places[named[1]] = Place(computation, at, at)
            if called := re.search(r"(?:-start| call)\(.*?(?:calls|to_apply)=%([\w.-]+)", text):
                callers[called[1]] = named[1]
            if done := re.search(r"-done\(%([^,)]+)", text):
                places[done[1]] = places[done[1]]._replace(end=line)

    def outermost(name):
        caller = callers.get(places[name].computation)
        return outermost(caller) if caller else name

    return places, {name: outermost(name) for name in places if outermost(name) != name}
