"""Time zones: every time of a source and of its label files is put on one clock, or refused.

Tables are loaded on the hospital's local clock, on which a day has its true start and end. That clock is the one of the
setting `time_zone`. Without the setting it is the offset that the source's times carry, and the dataset is then written
in UTC. A source whose times carry no zone stays as it is.
"""

from typing import TYPE_CHECKING, Any

from ...errors import InputError

if TYPE_CHECKING:
    from .database import Database


class Clock:
    """The clock of one preparation.

    Attributes:
        zone: The name of the local time zone, if the user has stated it.
        offset: Minutes by which the local clock is ahead of UTC. It is None unless the dataset is written in UTC.
    """

    def __init__(self, db: "Database") -> None:
        self.db = db
        self.zone: str | None = db.settings.time_zone
        self.offset: int | None = None
        self._day_lag = 0
        self._zoned: str | None = None
        self._unzoned: str | None = None
        self._unchecked: list[tuple[str, str]] = []

    def describe(self) -> dict[str, Any]:
        """What the dataset's manifest keeps."""
        return {"time_zone": self.zone, "utc_offset": self.offset}

    def resume(self, manifest: dict[str, Any]) -> None:
        """Take up the clock of a prepared dataset. One that names no clock reads times with a zone in UTC."""
        clock = manifest.get("clock", {"time_zone": None, "utc_offset": None})
        if clock["time_zone"] and self.zone not in (None, clock["time_zone"]):
            raise InputError(f"The dataset was prepared with time_zone = {clock['time_zone']}, not {self.zone}.")
        self.zone, self.offset = self.zone or clock["time_zone"], clock["utc_offset"]
        if self.offset is not None:
            self._zoned = "the dataset's source"
        elif "clock" in manifest:
            self._unzoned = "the dataset's source"
        else:
            self.zone = self.zone or "UTC"

    def local(self, rows: str, time: str, offset: str | None, place: str, may_be_dates: bool = True) -> str:
        """SQL for a column's times on the local clock.

        Args:
            rows: What follows FROM in a query of the column.
            time: SQL for the times as they are written.
            offset: SQL for each time's minutes ahead of UTC, which is null where it has no zone. None if none has one.
            place: The column's file and name, for a message.
            may_be_dates: Whether a column that is always at midnight holds dates, which no zone may move.
        """
        timed = f"FROM {rows} WHERE NOT is_midnight({time})"
        self._unchecked.append((f"{timed} AND {offset or 'NULL'} IS NULL", place))
        local = time
        if offset and self._any(f"{timed if may_be_dates else f'FROM {rows} WHERE true'} AND {offset} IS NOT NULL"):
            self._zoned = self._zoned or place
            local = self._convert(rows, time, offset)
        self._refuse_two_clocks()
        return local

    def stored(self, time: str) -> str:
        """SQL for a local time as the dataset stores it."""
        if self.offset is None:
            return time
        if self.zone:
            return f"timezone('UTC', timezone('{self.zone}', {time}))"
        return f"({time} - to_minutes({self.offset}))"

    def _any(self, rows: str) -> bool:
        return bool(self.db.rows(f"SELECT 1 {rows} LIMIT 1"))

    def _convert(self, rows: str, time: str, offset: str) -> str:
        if self.zone:
            return f"coalesce(timezone('{self.zone}', timezone('UTC', {time} - to_minutes({offset}))), {time})"
        found = self.db.rows(f"SELECT {offset} FROM {rows} GROUP BY ALL ORDER BY count(*) DESC, 1")
        offsets = [minutes for (minutes,) in found if minutes is not None]
        named = [minutes for minutes in offsets if minutes]  # UTC says nothing of where the hospital is.
        if self.offset is None:
            # Winter time, in which a day ends latest.
            self.offset = min(minutes for minutes in offsets if abs(minutes - (named or [0])[0]) <= 60)
        if (lag := self.offset - min(named, default=self.offset)) > self._day_lag:
            # Among several zones, a date is known only once it has ended in all of them.
            self._day_lag = lag
            self.db.run(f"CREATE OR REPLACE MACRO day_end(t) AS date_trunc('day', t) + to_seconds({86399 + 60 * lag})")
        # A midnight in summer time stays a midnight, as it may stand for a date.
        shift = f"{self.offset} - {offset}"
        return f"if({offset} IS NULL OR is_midnight({time}) AND {shift} = -60, {time}, {time} + to_minutes({shift}))"

    def _refuse_two_clocks(self) -> None:
        """Columns are searched for times of day only once a zone has been met, which in most sources is never."""
        if self.zone or not self._zoned:
            return
        self._unzoned = self._unzoned or next((place for rows, place in self._unchecked if self._any(rows)), None)
        self._unchecked.clear()
        if self._unzoned:
            raise InputError(
                f"There are times with a zone in {self._zoned}, and times with none in {self._unzoned}. State the zone "
                "of those that have none with the setting time_zone, such as Asia/Tokyo or UTC, or write every time "
                "with its zone."
            )
