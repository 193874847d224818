"""Actors play CartPole with a learner's newest weights. One is killed, and its successor plays on.

    python actor_learner.py

It needs gymnasium, and no broker.
"""

import itertools
import multiprocessing
import sys

import gymnasium
import numpy as np

import tstage

EPISODES_PER_UPDATE = 8
LONGEST_EPISODE, GOOD_ENOUGH = 200, 190
ACTOR_DIES_AT, MOST_UPDATES = 5, 500
PATIENCE = 60


def say(line: str) -> None:
    """In one write, so that the lines of different processes never run together."""
    print(f"{line}\n", end="", flush=True)


def chance_of_right(weights: np.ndarray, observations: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(observations @ weights / 2)) / 2


def act(number: int, policy: tstage.Snapshot, episodes: tstage.Queue) -> None:
    game = gymnasium.make("CartPole-v1", max_episode_steps=LONGEST_EPISODE)
    random = np.random.default_rng(number)
    for count in itertools.count():
        version, weights = policy.latest(copy=False)  # at once, and never half written
        if count == 0:
            say(f"actor {number} begins with version {version}")
        observation, _ = game.reset(seed=int(random.integers(2**31)))
        seen, actions, fell, lasted = [], [], False, False
        while not (fell or lasted):
            seen.append(observation)
            actions.append(int(random.random() < chance_of_right(weights, observation)))
            observation, _, fell, lasted, _ = game.step(actions[-1])
        episodes.put([np.array(seen), np.array(actions), number], timeout=PATIENCE)


def improve(weights: np.ndarray, batch: list[list[tstage.Tensor]]) -> np.ndarray:
    """One step of REINFORCE, of a fixed length."""
    seen, actions = (np.concatenate([episode[i] for episode in batch]) for i in (0, 1))
    steps_left = np.concatenate([np.arange(episode[1].shape[0], 0, -1) for episode in batch])
    returns = 1 - 0.98**steps_left
    gradient = (returns - returns.mean()) * (actions - chance_of_right(weights, seen)) @ seen
    gradient /= seen.var(axis=0) ** 0.75
    return weights + gradient / np.linalg.norm(gradient)


def learn(client: tstage.Client) -> None:
    policy = client.snapshot("policy")
    episodes = client.queue("episodes", ["float32", "int64", "int64"], capacity=2)
    actors = []

    def start_actor() -> None:
        arguments = (len(actors), policy, episodes)
        actors.append(multiprocessing.Process(target=act, args=arguments, daemon=True))
        actors[-1].start()

    weights = np.zeros(4)
    policy.publish(weights)
    start_actor()
    start_actor()
    for update in range(1, MOST_UPDATES):
        batch = [episodes.get(timeout=PATIENCE) for _ in range(EPISODES_PER_UPDATE)]
        weights = improve(weights, batch)
        version = policy.publish(weights)
        if update == ACTOR_DIES_AT:
            say(f"killing actor 0 at version {version}")
            actors[0].kill()
            start_actor()
        score = np.mean([actions.shape[0] for _, actions, _ in batch])
        if score >= GOOD_ENOUGH and any(actor == 2 for _, _, actor in batch):
            say(f"the pole stands for {score:.0f} steps after {update} updates")
            return
    sys.exit("error: the policy did not learn")


if __name__ == "__main__":
    with tstage.Broker() as broker, broker.connect() as client:
        try:
            learn(client)
        finally:
            for actor in multiprocessing.active_children():
                actor.kill()
