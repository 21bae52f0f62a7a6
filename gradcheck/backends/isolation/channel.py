"""Requests and their answers, one for one, so that no answer is taken for that of another request."""

import queue
import threading
import weakref
from contextlib import suppress

from gradcheck.backends.isolation import protocol
from gradcheck.backends.isolation.process import Process
from gradcheck.backends.isolation.protocol import Message
from gradcheck.errors import GarbledError

# So much of a line is read before it has to look like an answer.
_GLANCE_BYTES = 2**16
# An answer is in memory as a line, as JSON and as arrays, so its line may take only this part of the limit.
_LINE_SHARE = 4
# The output of a process that has ended is read at once, unless a child of it holds the pipe open.
_DRAIN_SECONDS = 2.0


class Channel:
    """A process's standard input and output.

    Requests are numbered, and a Python worker (`is_worker`) repeats each number. A command need not, so a
    thread reads ahead to notice a line that answers nothing. A worker is spared that thread's delay.
    """

    def __init__(self, process: Process, memory: int, is_worker: bool) -> None:
        self._process, self._memory, self._is_worker, self._asked = process, memory, is_worker, 0
        self.has_ids = False
        self._ahead: queue.SimpleQueue[tuple[bytes, Message | Exception]] = queue.SimpleQueue()
        if is_worker:
            weakref.finalize(self, process.output.close).atexit = False
        else:
            threading.Thread(target=self._read_ahead, daemon=True).start()

    def ask(self, request: Message) -> Message:
        request["id"] = self._asked = self._asked + 1
        if not self._ahead.empty() and (stray := self._ahead.get()[0]):
            raise GarbledError(surplus(stray))
        with suppress(BrokenPipeError):  # What it wrote before it ended may say why.
            protocol.send(request, self._process.write)
        _, answer = self._receive() if self._is_worker else self._ahead.get()
        if isinstance(answer, Exception):
            raise answer
        if answer.get("id", self._asked) != self._asked:
            raise GarbledError(f'an answer with the "id" of another request than number {self._asked}')
        self.has_ids = "id" in answer
        return answer

    def rest(self) -> bytes:
        """Of a command that has ended: a line that nothing asked for, unless it is a mere farewell."""
        with suppress(queue.Empty):
            if (line := self._ahead.get(timeout=_DRAIN_SECONDS)[0]).lstrip().startswith(b"{"):
                return line
        return b""

    def _read_ahead(self) -> None:
        with self._process.output as output:
            count = 0
            while count <= self._asked and (received := self._receive())[0]:
                count += 1
                self._ahead.put(received)
            # Twice, since one may be taken for a stray line. The rest is dropped, so that no write blocks.
            self._ahead.put((b"", EOFError()))
            self._ahead.put((b"", EOFError()))
            while output.read1():
                pass

    def _receive(self) -> tuple[bytes, Message | Exception]:
        """The next line that is not blank, and its message or why it has none."""
        output, limit = self._process.output, self._memory // _LINE_SHARE
        while (line := output.readline(_GLANCE_BYTES)).isspace():
            pass
        if not line.endswith(b"\n") and (not line or line.lstrip().startswith(b"{")):
            line += output.readline(limit)
            if len(line) >= limit:
                begins = protocol.quoted(line[:80])
                return line, GarbledError(f"a line of over {limit >> 20} MB, which begins {begins}")
            if not line.endswith(b"\n"):
                return line, EOFError()
        try:
            message = protocol.message_of(line)
            if self._is_worker:
                protocol.read_attached(message, output, self._memory)
            else:
                message.pop("attached", None)  # From a command, it is an unknown key like any other.
        except GarbledError as error:
            return line, error
        return line, message


def surplus(line: bytes) -> str:
    advice = "Each request gets one line, and logs belong on standard error"
    return f"a line after its last answer: {protocol.quoted(line)}. {advice}"
