//! Connection strings, in either of libpq's forms. libpq's own parser is linked only into the
//! walreceiver's library, which offers none of this. They stay bytes: a password may be in any encoding.

use bstr::ByteSlice;

const SCHEMES: [&str; 2] = ["postgresql://", "postgres://"];

type Pair = (Vec<u8>, Vec<u8>);

/// The value that `conninfo` gives `key`.
pub fn value(conninfo: &[u8], key: &str) -> Option<Vec<u8>> {
    let pairs = after_scheme(conninfo).map_or_else(|| keyword_pairs(conninfo), uri_pairs);
    pairs.into_iter().rev().find(|(found, _)| found == key.as_bytes()).map(|(_, value)| value)
}

/// `conninfo`, with `key` set to `value` whatever it said before. Neither may need quoting.
pub fn with(conninfo: &[u8], key: &str, value: &str) -> Vec<u8> {
    let separator = match after_scheme(conninfo).map(|uri| split_user(uri).1) {
        None => " ",
        Some([.., b'?' | b'&']) => "",
        Some(rest) if rest.contains(&b'?') => "&",
        Some(_) => "?",
    };
    // A last keyword with no value would take what follows as its value.
    let is_open = separator == " "
        && conninfo.trim_ascii_end().ends_with(b"=")
        && keyword_pairs(conninfo).last().is_some_and(|(_, value)| value.is_empty());
    [conninfo, format!("{}{separator}{key}={value}", if is_open { "''" } else { "" }).as_bytes()].concat()
}

/// `message`, with any secret of `conninfo` blotted out. It must not have been turned into text yet.
pub fn without_secrets(message: &[u8], conninfo: &[u8]) -> Vec<u8> {
    let secrets = ["password", "sslpassword", "oauth_client_secret"].map(|key| value(conninfo, key));
    let secrets = [Some(conninfo.to_vec())].into_iter().chain(secrets).flatten();
    secrets
        .filter(|secret| !secret.is_empty())
        .fold(message.to_vec(), |text, secret| text.replace(secret, "********"))
}

fn after_scheme(conninfo: &[u8]) -> Option<&[u8]> {
    SCHEMES.iter().find_map(|scheme| conninfo.strip_prefix(scheme.as_bytes()))
}

/// A URI's `user:password`, and what follows it.
fn split_user(uri: &[u8]) -> (&[u8], &[u8]) {
    match uri.find_byteset("@/") {
        Some(at) if uri[at] == b'@' => (&uri[..at], &uri[at + 1..]),
        _ => (b"", uri),
    }
}

fn uri_pairs(uri: &[u8]) -> Vec<Pair> {
    let (user, rest) = split_user(uri);
    let password = user.split_once_str(":").map(|(_, password)| (&b"password"[..], password));
    let query = rest.split_once_str("?").map_or(&b""[..], |(_, query)| query);
    let pairs = password.into_iter().chain(query.split_str("&").filter_map(|pair| pair.split_once_str("=")));
    let decoded = |bytes: &[u8]| percent_encoding::percent_decode(bytes).collect();
    pairs.map(|(key, value)| (decoded(key), decoded(value))).collect()
}

fn keyword_pairs(mut rest: &[u8]) -> Vec<Pair> {
    let mut pairs = Vec::new();
    while let Some((key, after)) = rest.split_once_str("=") {
        let after = after.trim_ascii_start();
        let quoted = after.starts_with(b"'");
        let mut bytes = after[usize::from(quoted)..].iter();
        let mut value = Vec::new();
        while let Some(&byte) = bytes.next() {
            match byte {
                b'\\' => value.extend(bytes.next()),
                b'\'' if quoted => break,
                byte if byte.is_ascii_whitespace() && !quoted => break,
                byte => value.push(byte),
            }
        }
        pairs.push((key.trim_ascii().to_vec(), value));
        rest = bytes.as_slice();
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMS: [&str; 4] = [
        r"host=a password = 'p?s \'x' application_name=b",
        r"application_name=old application_name='b' password=p?s\ 'x user=",
        "postgresql://u:p?s%20'x@a,c:5433/db?application_name=b",
        "postgres://a?password=p%3Fs%20%27x&application_name=%62",
    ];

    #[test]
    fn a_value_is_found_in_every_form() {
        for form in FORMS {
            assert_eq!(value(form.as_bytes(), "application_name").unwrap(), b"b", "{form}");
            assert_eq!(value(form.as_bytes(), "password").unwrap(), b"p?s 'x", "{form}");
        }
    }

    #[test]
    fn a_value_is_overridden_in_every_form() {
        for form in FORMS.into_iter().chain(["postgresql://u:p?s@a/db", ""]) {
            let changed = with(form.as_bytes(), "application_name", "new");
            assert_eq!(value(&changed, "application_name").unwrap(), b"new", "{form}");
            assert_eq!(value(&changed, "password"), value(form.as_bytes(), "password"));
        }
    }

    #[test]
    fn a_password_outside_utf_8_stays_as_it_is() {
        for form in [&b"password=caf\xE9"[..], b"postgres://u:caf%E9@a"] {
            assert_eq!(value(&with(form, "application_name", "new"), "password").unwrap(), b"caf\xE9");
            assert_eq!(without_secrets(b"bad: caf\xE9", form), b"bad: ********");
        }
    }

    #[test]
    fn a_password_never_stays_in_a_message() {
        for form in FORMS {
            let message = format!("bad: {form}; p?s 'x");
            assert_eq!(without_secrets(message.as_bytes(), form.as_bytes()), b"bad: ********; ********");
        }
    }
}
