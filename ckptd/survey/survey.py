"""What one look at a run gave: the scan, the stored state and the plan."""

from msgspec.structs import replace

from ckptd.config.policy import Policy
from ckptd.model.context import Context, Pressure
from ckptd.model.jobs import AnyJob
from ckptd.model.plan import Plan
from ckptd.model.run import Run
from ckptd.model.sweep import Verdict
from ckptd.policy.planner import plan
from ckptd.policy.space.limits import Demand
from ckptd.system import clock
from ckptd.system.room import Room


def takes_away(plan: Plan) -> bool:
    """Whether the plan has anything enter or leave the run or the trash."""
    return bool(plan.purges or plan.leftovers or plan.put_back or plan.spare_placeholders) or any(
        each.remove or each.slim for each in plan.decisions
    )


def calls_for_nothing(plan: Plan) -> bool:
    return not (plan.jobs or takes_away(plan))


class Survey:
    def __init__(
        self,
        run: Run,
        context: Context,
        policy: Policy,
        room: Room | None,
        last: "Survey | None" = None,
    ) -> None:

        self.run = run
        self.context = context
        self.policy = policy
        self.room = room
        self._basis: tuple[Run, Context] = run, context
        if last and self._is_at_rest_since(last):
            # The old plan refers to the old records, so the equal new ones are dropped to save memory.
            self._basis = last._basis
            # That plan was made under its sweep's last verdict, which `judge` may now replace.
            self.run, self.context = last.run, replace(last._basis[1], verdict=last.context.verdict)
            self.plan: Plan = last.demand.plan
        else:
            self.plan = self._plan()
        # The limits that runs share are divided by the plans that ignore them.
        self.demand: Demand = Demand(self.plan, self.context, policy.evict)

    def _is_at_rest_since(self, last: "Survey") -> bool:
        """Nothing has changed, and the last plan called for nothing. So reusing it can remove nothing."""
        was = last.demand.plan
        return (
            (last.policy is self.policy or last.policy == self.policy)
            and calls_for_nothing(was)
            and not last.demand.context.in_flight
            and (was.wake_at is None or clock.now() < was.wake_at)
            and last._basis == self._basis
        )

    def _plan(self) -> Plan:
        return plan(self.run, self.context, self.policy, clock.now())

    def judge(self, verdict: Verdict | None) -> None:
        """Call it before `press`, since what a sweep removes need not be evicted elsewhere."""
        if verdict != self.context.verdict:
            self.context = replace(self.context, verdict=verdict)
            self.plan = self._plan()
            self.demand = Demand(self.plan, self.context, self.policy.evict)

    def press(self, pressure: Pressure) -> None:
        if pressure != self.context.pressure:
            self.context = replace(self.context, pressure=pressure)
            self.plan = self._plan()

    def started(self, job: AnyJob) -> None:
        """From now on the job's room is taken, and no longer only asked for."""
        was, context = self.demand.plan, self.demand.context
        waiting = replace(was, jobs=tuple(each for each in was.jobs if each.key != job.key))
        self.demand = Demand(
            waiting, replace(context, in_flight=(*context.in_flight, job)), self.policy.evict
        )
