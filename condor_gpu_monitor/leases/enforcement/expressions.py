"""One slot's leases as ClassAd expressions. They hold the times, so a lease ends with none of our code alive.

START can refuse a job but can't choose its GPU, so a partitionable slot keeps a count of each kind. Its
dynamic slots get the same expressions. Whatever is undefined refuses no one.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from string import ascii_letters
from typing import Literal

from condor_gpu_monitor.common.attributes.text import literal, quoted
from condor_gpu_monitor.leases.enforcement.placing import Placement
from condor_gpu_monitor.leases.enforcement.slots import StartdGpus
from condor_gpu_monitor.leases.holder import Holder
from condor_gpu_monitor.leases.lease import Lease

# A job that is running is never refused, since a site's PREEMPT may be made from START.
_IS_NEW_JOB = 'isString(TARGET.User) && (MY.Activity =?= "Idle" || TARGET.User =!= MY.RemoteUser)'
# Older startds crash if START is false while they accept a claim (HTCONDOR-3013).
_IS_FRESH_CLAIM = (
    'MY.State =?= "Claimed" && MY.Activity =?= "Idle" && MY.EnteredCurrentActivity =?= MY.EnteredCurrentState'
)
# Some accept any claim of a static slot, so it must refuse the job. Only the claim's request has this.
_IS_CLAIM_REQUEST = "TARGET._condor_SECURE_CLAIM_ID =?= true"
# A refusal counts as a run of the job. So a static slot with a stale match refuses a job only once.
_WAS_REFUSED = "TARGET.User =?= MY.RemoteUser && TARGET.NumShadowStarts - (TARGET.NumJobStarts ?: 0) > 1"
_NO_LEASES = {
    "GPUsLeases": "{}",
    "GPUsLeaseRefuses": "false",
    "GPUsLeaseClosesClaim": "false",
    "GPUsKept": "0",
    "GPUsUnderLease": '""',
}


def slot_expressions(
    node: StartdGpus, slot: int, places: Sequence[Placement], since: Mapping[int, int]
) -> dict[str, str]:
    """Return the slot's expressions by attribute.

    `since` has, by lease, the time from which new claims of this slot have heeded it.
    """
    rules = _Rules(node, slot, [place for place in places if place.device.slot == slot])
    if not rules.leases:
        return _NO_LEASES
    # A schedd reuses a claim by its copy of the slot's ad, which lacks the leases added since.
    is_old = _any(f"{_is_active(it)} && MY.EnteredCurrentState <= {since[it.id]}" for it in rules.leases)
    if slot in node.partitionable:
        refuses, kept = rules.partitionable_rules(since)
        closes, spared = f"MY.PartitionableSlot =!= true && MY.GPUs > 0 && {is_old}", _IS_CLAIM_REQUEST
        spared += " || TARGET.User =?= MY.RemoteUser || MY.PartitionableSlot =?= true"
    else:
        refuses, kept = (
            rules.static_refuses("Job"),
            f"ifThenElse({rules.is_leased()} && !isString(MY.RemoteUser), MY.GPUs, 0)",
        )
        closes = f"{is_old} || {rules.static_refuses('Claim')}"
        spared = f"{_IS_CLAIM_REQUEST} || ({_WAS_REFUSED}) =?= true"
    listed = [
        {"Lease": it.id, "Owner": it.owner, "Group": it.group, "Reason": it.reason[:100]}
        | {"Start": it.start, "End": it.end, "GPUs": [place.device.id for place in theirs]}
        for it, theirs in rules.leases.items()
    ]
    return {
        **rules.parts,
        "GPUsLeases": literal(listed),
        "GPUsLeaseRefuses": f"{_IS_NEW_JOB} && !({_IS_FRESH_CLAIM} && ({spared})) && ({refuses})",
        "GPUsLeaseClosesClaim": closes,
        "GPUsKept": kept,
    }


class _Rules:
    """Builds one slot's expressions, and in `parts` the helper attributes to which they refer.

    In those attributes' names and values, each holder has a number and each kind of GPU a letter.
    """

    def __init__(self, node: StartdGpus, slot: int, places: Sequence[Placement]) -> None:
        self.parts: dict[str, str] = {}
        self.leases: dict[Lease, list[Placement]] = {}
        for place in places:
            self.leases.setdefault(place.lease, []).append(place)
        self._devices = [device for device in node.devices if device.slot == slot]
        kinds = list(dict.fromkeys(device.kind for device in self._devices if node.lists_free_gpus))
        self._is_mixed, self._has_rollup = len(kinds) > 1, node.has_rollup
        self._letters = {it.id: ascii_letters[kinds.index(it.kind) if kinds else 0] for it in self._devices}
        holders = sorted({lease.holder for lease in self.leases}, key=lambda it: it.precedence)
        self._holders: dict[int, Holder] = dict(enumerate(holders, 1))
        for number, holder in self._holders.items():
            self._part(f"Job{number}", holder.includes_job())
            self._part(f"Claim{number}", holder.includes_claim())
            self._part(f"On{number}", _any(map(_is_active, self._leases_of(number))))

    def _part(self, name: str, expression: str) -> str:
        self.parts[f"GPUsLease{name}"] = expression
        return f"MY.GPUsLease{name}"

    def _leases_of(self, number: int) -> list[Lease]:
        return [lease for lease in self.leases if lease.holder == self._holders[number]]

    def is_leased(self) -> str:
        return _any(f"MY.GPUsLeaseOn{number}" for number in self._holders)

    def static_refuses(self, of: Literal["Job", "Claim"]) -> str:
        """Whether a static slot is leased, but not to the owner of its job or claim.

        Such a slot gives all its GPUs to any job, even to one that asks for none.
        """
        welcome = _any(f"MY.GPUsLeaseOn{number} && MY.GPUsLease{of}{number}" for number in self._holders)
        return f"{self.is_leased()} && !{welcome}"

    def partitionable_rules(self, since: Mapping[int, int]) -> tuple[str, str]:
        """Expressions for whether a partitionable or dynamic slot refuses a job, and for the GPUs kept."""
        self.parts["GPUsUnderLease"] = self._marks()
        self._part("Marks", 'join("", MY.ChildGPUsUnderLease)' if self._has_rollup else self._marks_as_read())
        if self._is_mixed:
            self._add_offer()
        refusals, kept = [], []
        for letter in sorted({self._letters[it.device.id] for its in self.leases.values() for it in its}):
            free, takes = "MY.GPUs", "TARGET.RequestGPUs"
            if self._is_mixed:
                free = _count(letter, "MY.GPUsLeaseFree")
                offered = "substr(MY.GPUsLeaseOffered, 0, int(TARGET.RequestGPUs))"
                takes = self._part(f"Takes_{letter}", _count(letter, offered))
            unmet = self._unmet(letter)
            own = _sum(f"ifThenElse(MY.GPUsLeaseJob{n}, {it}, 0)" for n, it in unmet.items())
            others = _sum(f"ifThenElse(MY.GPUsLeaseJob{n}, 0, {it})" for n, it in unmet.items())
            # A holder may always take what is still due to them, or two holders would block each other.
            refusals.append(f"{takes} > {own} && {free} - {takes} < {others}")
            kept.append(f"min({{{free}, {_sum(unmet.values())}}})")
        new = f"TARGET.RequestGPUs > 0 && {_any(refusals)}"
        return (
            f"ifThenElse(MY.PartitionableSlot =?= true, {new}, {self._claim_refuses(since)})",
            f"ifThenElse(MY.PartitionableSlot =?= true, {_sum(kept)}, 0)",
        )

    def _claim_refuses(self, since: Mapping[int, int]) -> str:
        """Whether a dynamic slot refuses a job that is not a holder's.

        No other user may take over a holder's claim. An older claim is refused only if the site's
        CLAIM_WORKLIFE has not closed it, or if the job would preempt.
        """
        reasons = [
            f"{_is_active(lease)} && !MY.GPUsLeaseJob{number} && "
            f"(MY.EnteredCurrentState <= {since[lease.id]} || "
            f"MY.GPUsLeaseClaim{number} && TARGET.User =!= MY.RemoteUser)"
            for number in self._holders
            for lease in self._leases_of(number)
        ]
        return f'MY.State =?= "Claimed" && MY.GPUs > 0 && {_any(reasons)}'

    def _marks(self) -> str:
        """A dynamic slot's mark for each of its GPUs: ",<1><3>a" is one of kind a, with holders 1 and 3."""
        holders = ", ".join(f'ifThenElse(MY.GPUsLeaseClaim{n}, "<{n}>", "")' for n in self._holders)
        marks = 'strcat(replaceall(" ", MY.AssignedGPUs, ""), ",")'
        for letter, ids in self._ids_by_letter().items():
            pattern = "|".join(re.sub(r"[^\w:/-]", ".", name) for name in ids) if self._is_mixed else "[^,]+"
            marks = f'replaceall("({pattern}),", {marks}, "#{letter} ")'
        return f'ifThenElse(MY.GPUs > 0, replaceall("#", {marks}, strcat(",", {holders})), "")'

    def _marks_as_read(self) -> str:
        """The marks of the claims that the startd last listed. They lapse when a GPU comes free."""
        marks = ""
        for device in self._devices:
            for user in device.users:
                holders = "".join(f"<{n}>" for n, holder in self._holders.items() if holder.includes(user))
                marks += f",{holders}{self._letters[device.id]}"
        free = sum(device.copies - len(device.users) for device in self._devices if not device.offline)
        return f'ifThenElse(MY.GPUs <= {free}, "{marks}", "")'

    def _ids_by_letter(self) -> dict[str, list[str]]:
        letters = dict.fromkeys(self._letters.values())
        return {letter: [name for name, it in self._letters.items() if it == letter] for letter in letters}

    def _unmet(self, letter: str) -> dict[int, str]:
        """By holder, the GPUs of this kind that are leased to them and that they don't have."""
        due: dict[int, str] = {}
        unmet = {}
        for number, holder in self._holders.items():
            counts = {
                lease: sum(
                    it.device.copies for it in self.leases[lease] if self._letters[it.device.id] == letter
                )
                for lease in self._leases_of(number)
            }
            if not any(counts.values()):
                continue
            # One job may be of two holders, such as an owner and their group. It fills the first's first.
            held = _count(f"<{number}>[^,]*{letter}", "MY.GPUsLeaseMarks")
            for other, theirs in due.items() if holder.group else ():
                of_both = _count(f"<{other}>[^,]*<{number}>[^,]*{letter}", "MY.GPUsLeaseMarks")
                held += f" - min({{{theirs}, {of_both}}})"
            total = _sum(f"ifThenElse({_is_active(it)}, {count}, 0)" for it, count in counts.items() if count)
            due[number] = self._part(f"Due{number}{letter}", total)
            unmet[number] = self._part(
                f"Unmet{number}{letter}", f"max({{0, {due[number]} - max({{0, {held}}})}})"
            )
        return unmet

    def _add_offer(self) -> None:
        """Add the attributes that list the kinds of the free GPUs that fit the job, in the startd's order."""
        kind = '"?"'
        for letter, ids in self._ids_by_letter().items():
            kind = f'ifThenElse(stringListMember(Id, {quoted(",".join(ids))}), "{letter}", {kind})'
        self._part("Free", f'join("", evalInEachContext({kind}, MY.AvailableGPUs))')
        # Looking up the job's attribute leaves HTCondor in the job's scope, where the slot is TARGET.
        free = "TARGET.AvailableGPUs ?: MY.AvailableGPUs"
        fits = self._part("Fits", f"evalInEachContext(TARGET.RequireGPUs, {free})")
        letters = ", ".join(
            f'ifThenElse({fits}[{index}] =?= true, substr(MY.GPUsLeaseFree, {index}, 1), "")'
            for index in range(sum(device.copies for device in self._devices))
        )
        fitting = self._part("Fitting", f"strcat({letters})")
        # A job that no free GPU fits either asks for nothing special, or doesn't match anyway.
        self._part("Offered", f'ifThenElse({fitting} == "", MY.GPUsLeaseFree, {fitting})')


def _is_active(lease: Lease) -> str:
    return f"time() >= {lease.start} && time() < {lease.end}"


def _any(terms: Iterable[str]) -> str:
    return f"({' || '.join(terms)})"


def _sum(terms: Iterable[str]) -> str:
    return f"({' + '.join(terms)})"


def _count(pattern: str, text: str) -> str:
    """How often `pattern` is in `text`. ClassAds have no loop that can see the job."""
    return f'size(replaceall("[^#]+", replaceall("{pattern}", {text}, "#"), ""))'
