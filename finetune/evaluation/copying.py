"""Which stretches of a summary stand in its document, found in time linear in both."""

from collections.abc import Sequence


def copied_lengths(summary: Sequence[str], document: Sequence[str]) -> list[int]:
    """For each position i, the greatest n for which summary[i : i + n] also stands in the document.

    The document runs once through a suffix automaton of the summary. Both are read backwards, since an automaton
    tells the longest match that ends at a position.
    """
    moves, links, lengths, ends = _suffix_automaton(summary[::-1])
    longest = [0] * len(moves)  # Of each state's stretches, the longest that the document has.
    state = matched = 0
    known = moves[0]
    for word in reversed(document):
        if word not in known:
            state = matched = 0
            continue
        while word not in moves[state]:
            state = links[state]
            matched = lengths[state]
        state = moves[state][word]
        matched += 1
        if matched > longest[state]:
            longest[state] = matched
    order = sorted(range(1, len(moves)), key=lengths.__getitem__)
    for state in reversed(order):  # The document also has every suffix of what it has.
        if longest[state]:
            longest[links[state]] = lengths[links[state]]
    for state in order:
        longest[state] = longest[state] or longest[links[state]]
    return [longest[state] for state in reversed(ends)]


def _suffix_automaton(words: Sequence[str]) -> tuple[list[dict[str, int]], list[int], list[int], list[int]]:
    """For each state its moves, its suffix link and its greatest length; and the state of each prefix of `words`."""
    moves: list[dict[str, int]] = [{}]
    links, lengths, ends, last = [-1], [0], [], 0
    for word in words:
        state, last = last, len(moves)
        moves.append({})
        lengths.append(lengths[state] + 1)
        links.append(0)
        ends.append(last)
        while state >= 0 and word not in moves[state]:
            moves[state][word] = last
            state = links[state]
        if state < 0:
            continue
        links[last] = target = moves[state][word]
        if lengths[target] > lengths[state] + 1:
            clone = len(moves)
            moves.append(moves[target].copy())
            lengths.append(lengths[state] + 1)
            links.append(links[target])
            links[target] = links[last] = clone
            while state >= 0 and moves[state].get(word) == target:
                moves[state][word] = clone
                state = links[state]
    return moves, links, lengths, ends
