"""The pretraining loader in plain Python, one example at a time. Stored runs go on only while gapsum agrees with it."""

import hashlib
import math
from fractions import Fraction

import numpy as np

from tokenizer.ids import EOS, MASK_SENTENCE, MASK_WORD, UNKNOWN


def hashed(text):
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def seed_of(*parts):
    return hashed(repr(parts)) >> 1


def shuffled(index, size, key):
    half = 2 ** max(1, math.ceil((size - 1).bit_length() / 2))
    while True:
        left, right = divmod(index, half)
        for number in range(6):
            left, right = right, left ^ hashed(f"{key} {number} {right}") % half
        if (index := left * half + right) < size:
            return index


def batch(sizes, weights, batch_size, seed, step):
    """For each place: the source, the example's number, and the number of the first example of its stretch."""

    def taken(total):
        for index, weight in enumerate(weights):
            yield (count := int(total * Fraction(weight) / sum(map(Fraction, weights[index:]))))
            total -= count

    places, spans = [], zip(taken((step - 1) * batch_size), taken(step * batch_size), strict=True)
    for source, (size, (first, end)) in enumerate(zip(sizes, spans, strict=True)):
        for position in range(first, end):
            key, (block, within) = seed_of(seed, "order", source, position // size), divmod(position % size, 16)
            block = shuffled(block, size // 16, key) if block < size // 16 else block
            number = (16 * block + within + key) % size
            opens = position == first or within == 0 or number == 0
            places.append((source, number, number if opens else places[-1][2]))
    return places


def generator(seed):
    rng, state = np.random.Generator(np.random.PCG64()), {"state": seed, "inc": 0x5851F42D4C957F2D14057B7EF767814F}
    rng.bit_generator.state = {"bit_generator": "PCG64", "has_uint32": 0, "uinteger": 0, "state": state}
    return rng


def gaps_of(example, windowed, objective, rng):
    """The gaps, those that leave the source, and how many gaps were wanted."""
    lengths, strategy, ratios = example.sentence_lengths.tolist(), objective.strategy, objective.ratios
    if strategy == "none":
        return [], [], 0
    if strategy in ("lead", "random"):
        scores = [-(rng.random() if strategy == "random" else number) for number in range(len(lengths))]
    else:
        noise, stored = objective.score_noise, example.priorities[strategy]
        scores = [score * (1 + noise * rng.standard_normal()) if noise else score for score in stored]
    ratio = ratios[0] + (ratios[1] - ratios[0]) * rng.random() if len(ratios) == 2 else ratios[0]
    wanted = max(1, math.floor(len(lengths) * ratio + 1e-9))
    gaps = sorted(range(len(lengths)), key=lambda number: (scores[number], number), reverse=True)[:wanted]
    while windowed and len(gaps) > 1 and sum(lengths[number] for number in gaps) >= objective.target_tokens:
        gaps.pop()
    kept = [bool(objective.kept_share) and rng.random() < objective.kept_share for _ in lengths]
    return sorted(gaps), [number for number in gaps if not kept[number]], wanted


def masked(example, windowed, objective, word_starts, seed):
    """The fields of a `TokenizedPair`, and then the other fields of `Masked`."""
    rng, sentences = generator(seed), example.sentences()
    gaps, hidden, wanted = gaps_of(example, windowed, objective, rng)
    shown = [
        (token, number not in gaps)
        for number, sentence in enumerate(sentences)
        for token in ([MASK_SENTENCE] if number in hidden else sentence)
    ]
    asked = [(token, 1 if number in hidden else 2) for number in gaps for token in sentences[number]]
    cut = len(shown[objective.input_tokens - 1 :]) + len(asked[objective.target_tokens - 1 :])
    shown, asked = shown[: objective.input_tokens - 1], [*asked[: objective.target_tokens - 1], (EOS, 0)]
    source, positions, labels = [token for token, _ in shown] + [EOS], [], []
    if objective.word_mask_ratio:
        word_of, word = [], -1
        for place, (token, _) in enumerate(shown):
            word += place == 0 or bool(word_starts[token]) or not shown[place - 1][1]
            word_of.append(word)
        picked, fates = rng.random(word + 1), rng.random(word + 1)
        for place, (token, is_free) in enumerate(shown):
            if is_free and picked[word_of[place]] < objective.word_mask_ratio:
                other, fate = UNKNOWN + 1 + int(rng.random() * (len(word_starts) - UNKNOWN - 1)), fates[word_of[place]]
                source[place] = MASK_WORD if fate < 0.8 else other if fate < 0.9 else token
                positions.append(place)
                labels.append(token)
    target, parts = [token for token, _ in asked], [part for _, part in asked if gaps]
    return source, target, positions, labels, parts, len(gaps), wanted - len(gaps), cut


def hands(examples, expected_lengths, ranks):
    """Each rank's part of a batch of `masked` examples."""
    teams, total, result = min(max(len(examples) // 384, 1), ranks), sum(expected_lengths), [[] for _ in range(ranks)]
    by_team, before = [[] for _ in range(teams)], 0
    for place, length in enumerate(expected_lengths):
        holder_of_the_middle = math.ceil(Fraction(2 * before + length, 2 * total) * ranks) - 1
        by_team[holder_of_the_middle * teams // ranks].append(place)
        before += length
    for team, places in enumerate(by_team):
        loads = {rank: (0, 0) for rank in range(ranks) if rank * teams // ranks == team}
        for place in sorted(places, key=lambda place: -len(examples[place][0]) - len(examples[place][1])):
            source, target = map(len, examples[place][:2])
            *_, rank = min((source * held[0] + target * held[1], rank) for rank, held in loads.items())
            loads[rank] = loads[rank][0] + source, loads[rank][1] + target
            result[rank].append(place)
    return [[examples[place] for place in sorted(places)] for places in result]
