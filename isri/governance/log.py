"""The store's one table: entries that are chained by hash and signed by their actor, some with a sealed payload.

Nothing else is stored. What is live follows from reading the log through, so there is no other state to tamper with.
"""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from threading import RLock
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from isri.errors import InputError, Refused
from isri.files import output_folder
from isri.governance.keys import PLATFORM, Head, Key, Keys
from isri.governance.state import Entry, State

FORMAT_VERSION = 1
_APPLICATION = int.from_bytes(b"isri")
_WAIT = 120  # seconds, for another writer
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
    "CREATE TABLE log (number INTEGER PRIMARY KEY, entry TEXT NOT NULL, signature BLOB NOT NULL, sealed BLOB)",
)


def _canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def _associated(entry: Entry) -> bytes:
    """What a payload is bound to: its whole entry, but for the hash of the payload itself."""
    return _canonical({name: value for name, value in entry.items() if name != "sealed"})


class Log:
    def __init__(self, path: Path, keys: Keys) -> None:
        self.path, self.keys, self._lock = path, keys, RLock()
        self._held, self._first_noted = False, keys.head
        self._forget()

    def _forget(self) -> None:
        self._state = State()
        self._hashes: list[str] = []

    @contextmanager
    def _transaction(self, begin: str = "DEFERRED", create: bool = False) -> Iterator[sqlite3.Connection]:
        if not (create or self.path.is_file()):
            raise InputError(f"There is no store {self.path}.")
        with self._lock:
            try:
                with closing(sqlite3.connect(self.path, timeout=_WAIT, isolation_level=None)) as database:
                    database.text_factory = bytes
                    database.execute("PRAGMA synchronous = EXTRA")
                    database.execute(f"BEGIN {begin}")
                    yield database
                    database.execute("COMMIT")
            except BaseException as error:
                self._forget()  # which may be ahead of what was committed
                if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                    raise InputError(f"Cannot use the store {self.path}: {error}.") from error
                if isinstance(error, sqlite3.DatabaseError | UnicodeDecodeError):
                    raise Refused("Changed byte", f"{self.path} is damaged, or is no isri store ({error}).") from error
                raise

    def _take(self, text: bytes, signature: bytes) -> None:
        """Check the next entry, and apply it."""
        number = len(self._hashes) + 1
        try:
            entry = json.loads(text)
            public = self._state.authority(entry["actor"]).public if number > 1 else entry["public"]
            Ed25519PublicKey.from_public_bytes(bytes.fromhex(public.split(".")[0])).verify(signature, text)
            if (entry["number"], entry["previous"]) != (number, self._hashes[-1] if self._hashes else ""):
                raise ValueError("it does not follow the one before it")
            self._state.apply(entry)
        except (InvalidSignature, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = "its signature does not hold" if isinstance(error, InvalidSignature) else str(error).rstrip(".")
            raise Refused("Edited log", f"entry {number} of {self.path} is not as it was written ({cause}).") from error
        self._hashes.append(sha256(text).hexdigest())

    def _catch_up(self, database: sqlite3.Connection, noted: Head | None) -> None:
        [(application,)], [(version,)] = (database.execute(f"PRAGMA {n}") for n in ("application_id", "user_version"))
        if application != _APPLICATION:
            raise Refused("Changed byte", f"{self.path} is damaged, or is no isri store.")
        if version != FORMAT_VERSION:
            raise InputError(f"{self.path} has store format {version}; this isri reads up to {FORMAT_VERSION}.")
        seen = len(self._hashes)
        rows = database.execute("SELECT entry, signature FROM log WHERE number >= ? ORDER BY number", [seen]).fetchall()
        if not rows or (seen and sha256(rows[0][0]).hexdigest() != self._hashes[-1]):
            raise Refused("Truncated log", f"{self.path} no longer holds entry {seen or 1}.")
        for text, signature in rows[bool(seen) :]:
            self._take(text, signature)
        if noted and noted.store != self._hashes[0]:
            raise Refused("Wrong key", f"those in {self.keys.folder} belong to another store than {self.path}.")
        if noted and self._hashes[noted.entries - 1 : noted.entries] != [noted.hash]:
            raise Refused("Truncated log", f"{self.path} no longer holds entry {noted.entries}, which these keys saw.")

    @property
    def head(self) -> Head:
        return Head(store=self._hashes[0], entries=len(self._hashes), hash=self._hashes[-1])

    @contextmanager
    def reading(self) -> Iterator[State]:
        """The state after the last entry. It stands still meanwhile, for this thread and for others."""
        with self._lock:
            nested = self._held
            if not nested:
                self._read()
            self._held = True
            try:
                yield self._state
            finally:
                self._held = nested

    def _read(self) -> None:
        noted = self.keys.head  # read first, so that it cannot be ahead of the rows
        with self._transaction() as database:
            self._catch_up(database, noted)
        own = self._state.authorities
        if noted != self.head and any((key := self.keys.get(name)) and key.fits(own[name].public) for name in own):
            self.keys.note(self.head)

    def key(self, name: str, signing: bool = False) -> Key:
        with self.reading():
            return self._key(name, signing)

    def _key(self, name: str, signing: bool = False) -> Key:
        public, key = self._state.authority(name).public, self.keys.get(name)
        if key is None or (signing and key.sign is None):
            kind = "only a key that reads for" if key else "no key of"
            raise Refused("Wrong tenant", f"this needs the key of {name}, and {self.keys.folder} holds {kind} {name}.")
        if not key.fits(public):
            owners = [other for other, found in self._state.authorities.items() if key.fits(found.public)]
            if owners:
                raise Refused("Wrong tenant", f"the key given for {name} is that of {owners[0]}.")
            raise Refused(
                "Wrong key", f"the one for {name} in {self.keys.folder} is not the one that it enrolled with."
            )
        return key

    def _insert(self, database: sqlite3.Connection, key: Key, entry: Entry, payload: Any) -> Entry:
        time, previous = datetime.now(UTC).isoformat(timespec="seconds"), self._hashes[-1] if self._hashes else ""
        entry = entry | {"number": len(self._hashes) + 1, "previous": previous, "time": time}
        sealed = None if payload is None else key.encrypt(_canonical(payload), _associated(entry))
        text = _canonical(entry | ({} if sealed is None else {"sealed": sha256(sealed).hexdigest()}))
        self._state.apply(json.loads(text))
        self._hashes.append(sha256(text).hexdigest())
        row = entry["number"], text.decode(), key.signer.sign(text), sealed
        database.execute("INSERT INTO log VALUES (?, ?, ?, ?)", row)
        return self._state.entries[-1]

    def start(self, **details: Any) -> None:
        if self.keys.head is not None:
            raise InputError(f"The keys in {self.keys.folder} already serve a store; give a new store a new folder.")
        output_folder(self.path.parent)
        with self._transaction("IMMEDIATE", create=True) as database:
            if database.execute("SELECT 1 FROM sqlite_schema").fetchone():
                raise InputError(f"{self.path} already exists.")
            for statement in _SCHEMA:
                database.execute(statement)
            entry = {"actor": PLATFORM, "action": "create", "public": self.keys.make(PLATFORM)} | details
            key = self.keys.get(PLATFORM)
            assert key is not None
            self._insert(database, key, entry, None)
        self.keys.note(self.head)

    def append(
        self, actor: str, action: str, payload: Any = None, check: Callable[[State], Any] | None = None, **details: Any
    ) -> Entry:
        """Write an entry, if the rules and `check` allow it once all other writers are done. It is then on disk."""
        with self._lock:
            noted = self.keys.head
            with self._transaction("IMMEDIATE") as database:
                self._catch_up(database, noted)
                key = self._key(actor, signing=True)
                if check is not None:
                    check(self._state)
                entry = self._insert(database, key, {"actor": actor, "action": action} | details, payload)
            self.keys.note(self.head)
            return entry

    def _sealed(self, entry: Entry) -> bytes | None:
        with self._transaction() as database:
            query = "SELECT CAST(sealed AS BLOB) FROM log WHERE number = ?"
            [sealed] = database.execute(query, [entry["number"]]).fetchone() or [None]
        if entry.get("sealed") != (None if sealed is None else sha256(sealed).hexdigest()):
            raise Refused("Changed byte", f"the sealed {entry['action']} of entry {entry['number']} has been altered.")
        return sealed

    def unseal(self, entry: Entry) -> Any:
        return json.loads(self.key(entry["actor"]).decrypt(self._sealed(entry) or b"", _associated(entry)))

    def verify(self) -> dict[str, Any]:
        """Check everything from the start: the file, each entry, each payload, and each key that is at hand."""
        with self._lock:
            anchored = self._first_noted is not None
            with self._transaction() as database:
                if (found := database.execute("PRAGMA integrity_check").fetchone()[0]) != b"ok":
                    raise sqlite3.DatabaseError(found.decode(errors="replace"))
            self._forget()
            with self.reading() as state:
                keys = {name: self._key(name) for name in state.authorities if self.keys.get(name)}
                sealed = [(entry, content) for entry in state.entries if (content := self._sealed(entry))]
                opened = [keys[e["actor"]].decrypt(c, _associated(e)) for e, c in sealed if e["actor"] in keys]
                counts = {"sealed": len(sealed), "opened": len(opened), "keys": list(keys), "anchored": anchored}
                return self.head.model_dump() | counts
