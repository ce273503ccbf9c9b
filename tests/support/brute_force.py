"""Gap selection straight from its definition, in exact fractions."""

from collections import Counter
from fractions import Fraction

from gapsum.text.words import words


def f1(chosen, rest, unique):
    chosen, rest = (Counter(set(side) if unique else side) for side in (chosen, rest))
    return Fraction(2 * (chosen & rest).total(), chosen.total() + rest.total() or 1)


def priorities(sentences, strategy, words_of=words):
    bags = [words_of(sentence) for sentence in sentences]

    def score(numbers):
        chosen = [word for number, bag in enumerate(bags) if number in numbers for word in bag]
        rest = [word for number, bag in enumerate(bags) if number not in numbers for word in bag]
        return f1(chosen, rest, strategy.endswith("uniq"))

    count = len(bags)
    if strategy.startswith("ind"):
        return [float(score({number})) for number in range(count)]
    order = []
    while len(order) < count:
        order.append(max((score({*order, number}), number) for number in range(count) if number not in order)[1])
    return [float(count - order.index(number)) for number in range(count)]
