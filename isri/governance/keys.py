"""Each authority's keys, in a folder apart from the store, with a note of how far the store's log had got."""

import os
import secrets
import tempfile
import unicodedata
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Literal

import regex
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from isri.errors import InputError, Refused
from isri.files import output_folder, write_text
from isri.reading import read_text

PLATFORM = "platform"
_NONCE = 12  # bytes
_Hex = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


def checked_name(name: str) -> str:
    """Names become file names, so they have one case and one Unicode form."""
    name = unicodedata.normalize("NFC", name.strip().lower())
    if not regex.fullmatch(r"[\p{L}\p{N}][\p{L}\p{M}\p{N}_-]{0,47}", name):
        raise InputError(f"{name!r} is no name: use up to 48 letters, digits, - and _, starting with no sign.")
    return name


class Key(BaseModel, hide_input_in_errors=True):
    """Two independent secrets, so that an authority can let a server read its vectors without letting it sign."""

    format_version: Literal[1] = 1
    seal: _Hex = Field(repr=False)
    sign: _Hex | None = Field(default=None, repr=False)

    @property
    def seal_check(self) -> str:
        return sha256(b"isri seal check" + bytes.fromhex(self.seal)).hexdigest()

    @property
    def signer(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(self.sign or ""))

    @property
    def public(self) -> str:
        """What the log knows an authority by: its public key, and a hash of its sealing key."""
        return f"{self.signer.public_key().public_bytes_raw().hex()}.{self.seal_check}"

    def fits(self, public: str) -> bool:
        return self.public == public if self.sign else public.endswith(self.seal_check)

    def encrypt(self, content: bytes, associated: bytes) -> bytes:
        nonce = secrets.token_bytes(_NONCE)
        return nonce + AESGCM(bytes.fromhex(self.seal)).encrypt(nonce, content, associated)

    def decrypt(self, sealed: bytes, associated: bytes) -> bytes:
        return AESGCM(bytes.fromhex(self.seal)).decrypt(sealed[:_NONCE], sealed[_NONCE:], associated)


class Head(BaseModel):
    store: _Hex  # the hash of the log's first entry
    entries: int
    hash: _Hex  # and of its last


def _read[Form: BaseModel](form: type[Form], path: Path) -> Form | None:
    try:
        return form.model_validate_json(read_text(path)) if path.exists() else None
    except (ValidationError, OSError) as error:
        raise Refused("Wrong key", f"{path} is damaged, unreadable, or not from this version of isri.") from error


@dataclass(frozen=True)
class Keys:
    """A folder of key files. It serves one store."""

    folder: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder", Path(self.folder))

    def get(self, name: str) -> Key | None:
        return _read(Key, self.folder / f"{checked_name(name)}.key")

    def _put(self, name: str, key: Key) -> None:
        """A key is never overwritten, and is on disk before anything is sealed with it."""
        with tempfile.NamedTemporaryFile(dir=output_folder(self.folder), prefix=".") as file:  # for its owner's eyes
            file.write(key.model_dump_json().encode())
            file.flush()
            os.fsync(file.fileno())
            try:
                os.link(file.name, self.folder / f"{checked_name(name)}.key")
            except FileExistsError as error:
                raise InputError(f"{self.folder} already holds a key of {name}.") from error
        os.fsync(folder := os.open(self.folder, os.O_RDONLY))
        os.close(folder)

    def make(self, name: str) -> str:
        """The public part of an authority's key, which is made here if there is none yet."""
        if (key := self.get(name)) is None:
            self._put(name, key := Key(seal=secrets.token_hex(32), sign=secrets.token_hex(32)))
        if key.sign is None:
            raise InputError(f"{self.folder} holds a key of {name} that can only read.")
        return key.public

    def lend(self, name: str, folder: str | Path) -> None:
        """Put a key in another folder that reads what this authority sealed, and cannot act in its name."""
        if (key := self.get(name)) is None:
            raise InputError(f"{self.folder} holds no key of {name}.")
        (other := Keys(Path(folder)))._put(name, Key(seal=key.seal))
        if other.head is None and (head := self.head):
            other.note(head)

    @property
    def head(self) -> Head | None:
        return _read(Head, self.folder / "head.json")

    def note(self, head: Head) -> None:
        """The note only ever moves on. A folder that is mounted read-only keeps the one that it has."""
        if os.access(self.folder, os.W_OK):
            with FileLock(self.folder / ".lock"):
                if (known := self.head) is None or known.entries < head.entries:
                    write_text(self.folder / "head.json", head.model_dump_json())
