"""`lanewise show`: the code of a script's kernels at any stage, under the Python lines that it came from."""

from __future__ import annotations

import difflib
import enum
import itertools
import linecache
import os
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from lanewise.cli.common import named_target, plain_errors
from lanewise.cli.scripts import Script, ScriptArguments, launches_of, require_current
from lanewise.codegen import nvrtc, spelling
from lanewise.ir import printer
from lanewise.ir.source import CompileError, Location
from lanewise.ir.targets import DEFAULT_TARGET, Target
from lanewise.runtime.compilation import cache
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.kernel import specialization_of
from lanewise.runtime.watchers.dry_run import Pending

Line = tuple[Location | None, str]  # of generated code, with the Python line that it came from
_LABEL = "lanewise_file_"
_OPCODE = re.compile(r"^\s*(?:/\*\w+\*/\s*)?(?:@!?\w+\s+)?([A-Za-z]\w*)")
# A line of inline PTX may hold several statements, and the operands of a call have lines of their own.
_PTX_OPCODE = re.compile(
    r"(?:^|;)[\s{}]*(?:[\w$]+:\s*)?(?:@!?%?\w+\s+)?([a-z]\w*(?:\.[\w.:]+|(?=\s*;|\s+[\w$%(])))(?![\w.:])"
)


class Stage(str, enum.Enum):
    IR = "ir"
    CPP = "cpp"
    PTX = "ptx"
    MACHINE = "machine"


class _Code:
    """A specialization at one stage."""

    def __init__(self, specialization: Specialization, stage: Stage) -> None:
        self.specialization = specialization
        self.function = specialization.function
        self.stage = stage
        if stage is Stage.PTX and self.function.target.is_amd:
            raise ValueError(f"{self.function.target.name} has no PTX; use --as machine")
        places = {Location(*op.location.user[:2]) for op in self.function.body.walk()}
        self.files = sorted({place.file for place in places})
        readers = {Stage.IR: self._ir, Stage.CPP: self._cpp, Stage.PTX: self._ptx, Stage.MACHINE: self._machine}
        # C++ goes on counting after a `#line`, so the closing brace is given a line that is not its own.
        self.lines = [(place if place in places else None, text) for place, text in readers[stage]()]

    def _ir(self) -> Iterator[Line]:
        head, *lines = printer.show(self.function).rstrip("\n").split("\n")
        places = (op.location.user for op in self.function.body.walk())
        place = None
        yield None, head
        for text in lines:
            if text.strip() != "else":
                place = Location(*next(places)[:2])
                text = text.removesuffix(f"  # {os.path.basename(place.file)}:{place.line}")
            yield place, text

    def _cpp(self) -> Iterator[Line]:
        files = {spelling.path(file): file for file in self.files}
        place = None
        for text in self.specialization.source.splitlines():
            if found := re.fullmatch(r"#line (\d+)(?: (.*))?", text):
                line, path = found.groups()
                file = place.file if place and not path else files[path]
                place = Location(file, int(line))
            else:
                yield place, text

    def _labelled(self) -> nvrtc.Artifact:
        """The same code with numbers for its files, since each tool has its own way to spell an unusual path."""
        self.specialization.build(warn=False)  # whose errors name the instruction at fault
        labels = {spelling.path(file): f'"{_LABEL}{i}"' for i, file in enumerate(self.files)}
        source = re.sub(
            r"(?m)^(#line \d+ )(.*)$", lambda found: found[1] + labels[found[2]], self.specialization.source
        )
        return cache.build(source, self.function.target)

    def _ptx(self) -> Iterator[Line]:
        ptx = self._labelled().ptx
        files = {n: self.files[int(i)] for n, i in re.findall(rf'\.file\s+(\d+) ".*{_LABEL}(\d+)"', ptx)}
        from_entry = ptx[ptx.index(".visible .entry") :]
        body = re.split(r"(?m)^\s*\.(?:file|section)\s", from_entry)[0]
        place = None
        for text in body.splitlines():
            if re.match(r"\s*\.loc\s", text):
                places = re.findall(r"(?:\.loc|inlined_at)\s+(\d+) (\d+)", text)
                place = next((Location(files[n], int(line)) for n, line in places if n in files), place)
            elif text.strip() and not text.lstrip().startswith("//"):
                yield place, text.expandtabs(2)

    def _machine(self) -> Iterator[Line]:
        if self.function.target.is_amd:  # its assembly has no line table
            assembly = self.specialization.build(warn=False).log
            body, end, _ = assembly.partition("s_endpgm\n\t.section")
            kept = re.findall(r"(?m)^(?:\t[a-z].*|\.LBB\w+:)", body + end)
            yield from ((None, text.expandtabs(2)) for text in kept)
            return
        place = None
        for text in _disassembled(self._labelled().binary).splitlines():
            if found := re.search(rf'//## File .*?{_LABEL}(\d+)", line (\d+)', text):
                place = Location(self.files[int(found[1])], int(found[2]))
            elif re.match(r"\s*/\*\w+\*/|\.L_x_\d+:", text) and not re.search(r"\*/\s+NOP\s*;", text):
                yield place, re.sub(r"\s+", " ", text).strip()

    def opcodes(self) -> Iterator[tuple[Location | None, str]]:
        """PTX keeps its modifiers. For NVIDIA's machine code they are left off."""
        pattern = _PTX_OPCODE if self.stage is Stage.PTX else _OPCODE
        return ((place, opcode) for place, text in self.lines for opcode in pattern.findall(text))

    @property
    def has_instructions(self) -> bool:
        return self.stage in (Stage.PTX, Stage.MACHINE)

    def summary(self) -> str:
        function = self.function
        figures = [f"{function.threads} threads", f"{function.bytes_in('shared'):,} shared bytes"]
        if self.has_instructions:
            built = self.specialization.build(warn=False)
            figures += [f"{built.registers} registers", f"{built.spill_bytes:,} bytes spilled"]
            figures.append(f"{sum(1 for _ in self.opcodes()):,} instructions")
        return f"{function.name} for {function.target.name}: {', '.join(figures)}"


def _specialization_for(pending: Pending, target: Target) -> Specialization:
    if pending.specialization.function.target == target:
        return pending.specialization
    require_current(pending.specialization)
    return specialization_of(pending.launch, pending.arguments, target)


def _disassembled(binary: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        if tool := nvrtc.find_disassembler():
            path = Path(folder, "kernel.cubin")
            path.write_bytes(binary)
            command = [tool, "--print-code", "--print-line-info-inline", str(path)]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            if not done.returncode:
                return done.stdout
    return nvrtc.disassemble(binary)  # which says what is wrong with the tool


def _print_place(place: Location | None) -> None:
    if place:
        text = linecache.getline(place.file, place.line).strip()
        typer.secho(f"{os.path.basename(place.file)}:{place.line}  {text}".rstrip(), fg="cyan")
    else:
        typer.secho("(no Python line)", fg="cyan")


def _print_listing(code: _Code) -> None:
    for place, lines in itertools.groupby(code.lines, key=lambda line: line[0]):
        _print_place(place)
        typer.echo("\n".join(f"    {text}".rstrip() for _, text in lines))


def _print_difference(old: _Code, new: _Code) -> None:
    """Instructions are compared by their counts for each Python line, since registers and order always differ."""
    names = old.function.target.name, new.function.target.name
    if not old.has_instructions:
        before, after = ([text for _, text in code.lines] for code in (old, new))
        typer.echo("\n".join(difflib.unified_diff(before, after, *names, lineterm="")) or "The code is the same.")
        return
    counts: dict[Location | None, Counter[str]] = defaultdict(Counter)
    for code, sign in ((old, -1), (new, 1)):
        for place, opcode in code.opcodes():
            counts[place][opcode] += sign
    changed = [place for place, count in counts.items() if any(count.values())]
    typer.echo(f"--- {names[0]}\n+++ {names[1]}" if changed else "Each line has the same instructions.")
    for place in sorted(changed, key=lambda place: place[:2] if place else ("", 0)):
        _print_place(place)
        for mark, colour, count in (("-", "red", -counts[place]), ("+", "green", +counts[place])):
            if count:
                typer.secho(f"  {mark} {', '.join(f'{n} {opcode}' for opcode, n in count.most_common())}", fg=colour)


def _print_histogram(codes: Sequence[_Code]) -> None:
    counts = [Counter(opcode for _, opcode in code.opcodes()) for code in codes]
    typer.secho("\n" + "".join(f"{code.function.target.name:>9}" for code in codes) + "  instruction", bold=True)
    for opcode, _ in sum(counts, Counter[str]()).most_common():
        typer.echo("".join(f"{count[opcode]:>9,}" for count in counts) + f"  {opcode}")


def show(
    script: Script,
    arguments: ScriptArguments = None,
    stage: Annotated[Stage, typer.Option("--as", help="The stage to show.")] = Stage.MACHINE,
    target: Annotated[str, typer.Option(help="The chip to compile for.")] = DEFAULT_TARGET.name,
    against: Annotated[str | None, typer.Option(help="Show how the code for this chip differs.")] = None,
    kernel: Annotated[str | None, typer.Option(help="Show only the kernels of this name.")] = None,
    summary: Annotated[bool, typer.Option("--summary", help="Show only the figures and the histogram.")] = False,
) -> None:
    """Show the IR, C++, PTX or machine code of a script's kernels, beside their Python. No GPU is needed."""
    chip = named_target(target)
    other = None if against is None else named_target(against, "--against")
    with plain_errors():
        for pending in launches_of(script, arguments, chip, kernel):
            codes = [_Code(_specialization_for(pending, chip), stage)]
            typer.secho(codes[0].summary(), bold=True)
            if other:
                try:
                    codes.append(_Code(_specialization_for(pending, other), stage))
                    typer.secho(codes[1].summary(), bold=True)
                except (CompileError, ValueError) as error:
                    typer.echo(f"It does not compile for {other.name}: {error}\n")
                    continue
            if not summary:
                typer.echo()
                if other:
                    _print_difference(*codes)
                else:
                    _print_listing(*codes)
            if codes[0].has_instructions:
                _print_histogram(codes)
            typer.echo()
