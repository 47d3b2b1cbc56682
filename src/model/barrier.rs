//! The grammar of `slotguard.barrier`, which is that of `synchronous_standby_names`.

use crate::Name;
use crate::syntax::{Cursor, SyntaxError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    All,
    Any(usize),
    First(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Member {
    Named(Name),
    Wildcard,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Quorum {
    pub method: Method,
    /// Never empty.
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Barrier {
    /// Every standby that holds a lease.
    #[default]
    Auto,
    Off,
    /// Whatever `synchronous_standby_names` says.
    Synchronous,
    Listed(Quorum),
}

impl Barrier {
    pub fn parse(text: &str) -> Result<Barrier, SyntaxError> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Barrier::Auto);
        }
        if text.trim().eq_ignore_ascii_case("synchronous") {
            return Ok(Barrier::Synchronous);
        }
        Ok(parse_quorum(text, Method::All)?.map_or(Barrier::Off, Barrier::Listed))
    }

    /// The setting's text with one name changed. None if it has no list of its own.
    pub fn with_name_replaced(&self, old: &Name, new: &Name) -> Option<String> {
        let Barrier::Listed(Quorum { method, members }) = self else { return None };
        let spell = |member: &Member| match member {
            Member::Wildcard => "*".to_owned(),
            Member::Named(name) => {
                format!("\"{}\"", if name == old { new } else { name }.to_string().replace('"', "\"\""))
            }
        };
        let list = members.iter().map(spell).collect::<Vec<_>>().join(", ");
        Some(match method {
            Method::All => list,
            Method::Any(count) => format!("ANY {count} ({list})"),
            Method::First(count) => format!("FIRST {count} ({list})"),
        })
    }
}

impl Quorum {
    /// Reads `synchronous_standby_names`, where a bare list means its first. None if it is empty.
    pub fn of_synchronous_names(text: &str) -> Result<Option<Quorum>, SyntaxError> {
        parse_quorum(text, Method::First(1))
    }
}

fn parse_quorum(text: &str, bare: Method) -> Result<Option<Quorum>, SyntaxError> {
    let mut cursor = Cursor::new(text)?;
    if cursor.at_end() {
        return Ok(None);
    }
    let method = parse_head(&mut cursor)?;
    let mut members = vec![parse_member(&mut cursor)?];
    while cursor.take(',') {
        members.push(parse_member(&mut cursor)?);
    }
    if method.is_some() && !cursor.take(')') {
        return Err(cursor.expected("a comma or \")\""));
    }
    if !cursor.at_end() {
        return Err(cursor.expected(if method.is_some() { "the end" } else { "a comma" }));
    }
    Ok(Some(Quorum { method: method.unwrap_or(bare), members }))
}

/// Reads `ANY n (`, `FIRST n (` or `n (`, if the text starts with one.
fn parse_head(cursor: &mut Cursor<'_>) -> Result<Option<Method>, SyntaxError> {
    let mut ahead = *cursor;
    let word = ahead.take_while(is_word).to_ascii_lowercase();
    let method: fn(usize) -> Method = match word.as_str() {
        "any" => Method::Any,
        "first" => Method::First,
        _ if is_number(&word) && ahead.take('(') => {
            ahead = *cursor;
            Method::First
        }
        _ => return Ok(None),
    };
    let at_count = ahead;
    let count = ahead.take_while(is_word);
    if !is_number(count) {
        return Err(at_count.expected("a number of standbys"));
    }
    let count = count.parse::<u16>().ok().filter(|&count| count > 0);
    let count = count.ok_or_else(|| at_count.error("the number of standbys must be from 1 to 65535"))?;
    if !ahead.take('(') {
        return Err(ahead.expected("\"(\""));
    }
    *cursor = ahead;
    Ok(Some(method(count.into())))
}

fn parse_member(cursor: &mut Cursor<'_>) -> Result<Member, SyntaxError> {
    let start = *cursor;
    if cursor.take('*') {
        return Ok(Member::Wildcard);
    }
    let name = match cursor.take_quoted('"')? {
        Some(quoted) => quoted,
        None => {
            let word = cursor.take_while(is_word);
            if ["any", "first"].iter().any(|keyword| word.eq_ignore_ascii_case(keyword)) {
                return Err(start.error(format!("{word} is a keyword, and needs double quotes as a name")));
            }
            word.to_owned()
        }
    };
    match name.as_str() {
        "" => Err(start.expected("a standby's name")),
        "*" => Ok(Member::Wildcard),
        name => Name::new(name.as_bytes())
            .map(Member::Named)
            .ok_or_else(|| start.error(format!("a name has at most {} bytes", Name::LIMIT))),
    }
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '$' || !(c.is_ascii() || c.is_whitespace())
}

fn is_number(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(method: Method, names: &[&str]) -> Result<Barrier, SyntaxError> {
        let member = |&name: &&str| if name == "*" { Member::Wildcard } else { Member::Named(name.into()) };
        Ok(Barrier::Listed(Quorum { method, members: names.iter().map(member).collect() }))
    }

    #[test]
    fn every_form_is_read_as_people_type_it() {
        assert_eq!(Barrier::parse(" \t"), Ok(Barrier::Off));
        assert_eq!(Barrier::parse("Auto "), Ok(Barrier::Auto));
        assert_eq!(Barrier::parse("\"auto\""), listed(Method::All, &["auto"]));
        assert_eq!(Barrier::parse(" Synchronous "), Ok(Barrier::Synchronous));
        assert_eq!(Barrier::parse("a , b"), listed(Method::All, &["a", "b"]));
        assert_eq!(Barrier::parse("any 2(a,b,*)"), listed(Method::Any(2), &["a", "b", "*"]));
        assert_eq!(Barrier::parse("FIRST 1 ( a )"), listed(Method::First(1), &["a"]));
        assert_eq!(Barrier::parse("2 (a, 7)"), listed(Method::First(2), &["a", "7"]));
        assert_eq!(Barrier::parse("1, 2"), listed(Method::All, &["1", "2"]));
        assert_eq!(
            Barrier::parse(r#""node-1", "a ""b""", "any""#),
            listed(Method::All, &["node-1", "a \"b\"", "any"])
        );
        assert_eq!(Barrier::parse("\"synchronous\""), listed(Method::All, &["synchronous"]));
    }

    #[test]
    fn a_list_with_a_name_replaced_reads_back() {
        let barrier = Barrier::parse("any 2 (a, typo, *)").unwrap();
        let mended = barrier.with_name_replaced(&"typo".into(), &"x \"1\"".into()).unwrap();
        assert_eq!(Barrier::parse(&mended), listed(Method::Any(2), &["a", "x \"1\"", "*"]));
    }

    #[test]
    fn a_bare_synchronous_list_means_its_first() {
        assert_eq!(Quorum::of_synchronous_names("a, b").unwrap().unwrap().method, Method::First(1));
    }

    #[test]
    fn a_mistake_is_named_with_its_place() {
        for (text, message) in [
            ("ANY x (", "At character 5: expected a number of standbys, found \"x\"."),
            ("ANY 0 (a)", "At character 5: the number of standbys must be from 1 to 65535."),
            ("ANY 1 a", "At character 7: expected \"(\", found \"a\"."),
            ("ANY 1 (a", "At character 9: expected a comma or \")\", found the end."),
            ("ANY 1 (a) b", "At character 11: expected the end, found \"b\"."),
            ("a,,b", "At character 3: expected a standby's name, found \",b\"."),
            ("node-1", "At character 5: expected a comma, found \"-1\"."),
            ("é, \"b", "At character 4: the quote is never closed."),
            (&"n".repeat(64), "At character 1: a name has at most 63 bytes."),
            (&"n,".repeat(40_000), "At character 1: the value is longer than 64 kB."),
        ] {
            assert_eq!(Barrier::parse(text).unwrap_err().to_string(), message);
        }
    }
}
