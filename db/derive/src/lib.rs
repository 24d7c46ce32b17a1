//! The derive behind `selvage::db::types::SqlType`, which documents it.
#![forbid(unsafe_code)]

use heck::{ToKebabCase, ToLowerCamelCase, ToShoutySnakeCase, ToSnakeCase, ToUpperCamelCase};
use proc_macro2::TokenStream;
use quote::quote;
use syn::ext::IdentExt;
use syn::{Attribute, Data, DataEnum, DeriveInput, Error, Fields, Ident, LitStr, Path, Result};

/// Lets an enum, a newtype or a struct be bound as a parameter and read from a column.
#[proc_macro_derive(SqlType, attributes(sql))]
pub fn derive_sql_type(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let expanded = syn::parse(input).and_then(|input| expand(&input));
    expanded.unwrap_or_else(Error::into_compile_error).into()
}

/// The bodies of a type's three impls.
struct Bodies {
    /// What has the `type_info` and `compatible` to use.
    like: TokenStream,
    encode: TokenStream,
    decode: TokenStream,
}

fn expand(input: &DeriveInput) -> Result<TokenStream> {
    let name = &input.ident;
    if !input.generics.params.is_empty() {
        return Err(Error::new_spanned(
            &input.generics,
            "a SqlType cannot be generic",
        ));
    }
    let [case, path] = options(&input.attrs, ["rename_all", "crate"])?;
    let db: Path = path.map_or_else(|| syn::parse_str("selvage::db"), |path| path.parse())?;
    let types = quote!(#db::types);
    let Bodies {
        like,
        encode,
        decode,
    } = match &input.data {
        Data::Enum(data) => labels(name, data, case.as_ref(), &types)?,
        Data::Struct(data) => match &data.fields {
            Fields::Named(_) => composite(&data.fields, case.as_ref(), &types)?,
            Fields::Unnamed(fields) if fields.unnamed.len() == 1 => {
                let inner = &fields.unnamed[0].ty;
                Bodies {
                    like: quote!(<#inner as #types::Type<#types::Db>>),
                    encode: quote!(#types::Encode::<#types::Db>::encode_by_ref(&self.0, arguments)),
                    decode: quote!(#types::Decode::<#types::Db>::decode(value).map(Self)),
                }
            }
            _ => {
                return Err(Error::new_spanned(
                    name,
                    "give it named fields, or just one field",
                ));
            }
        },
        Data::Union(_) => return Err(Error::new_spanned(name, "a union has no SQL type")),
    };
    let result = quote!(::core::result::Result);
    Ok(quote! {
        impl #types::Element for #name {}

        impl #types::Type<#types::Db> for #name {
            fn type_info() -> #types::TypeInfo {
                #like::type_info()
            }
            fn compatible(ty: &#types::TypeInfo) -> bool {
                #like::compatible(ty)
            }
        }

        impl #types::Encode<'_, #types::Db> for #name {
            fn encode_by_ref(
                &self,
                arguments: &mut #db::Arguments,
            ) -> #result<#types::IsNull, #types::BoxDynError> {
                #encode
            }
        }

        impl #types::Decode<'_, #types::Db> for #name {
            fn decode(value: #types::ValueRef<'_>) -> #result<Self, #types::BoxDynError> {
                #decode
            }
        }
    })
}

fn labels(
    name: &Ident,
    data: &DataEnum,
    case: Option<&LitStr>,
    types: &TokenStream,
) -> Result<Bodies> {
    let (mut variants, mut labels) = (Vec::new(), Vec::new());
    for variant in &data.variants {
        let label = sql_name(&variant.ident, &variant.attrs, case)?;
        if !variant.fields.is_empty() {
            return Err(Error::new_spanned(
                variant,
                "a variant with fields has no SQL type; use Json",
            ));
        }
        if labels.contains(&label) {
            return Err(Error::new_spanned(
                variant,
                format!("two variants are called {label:?}"),
            ));
        }
        variants.push(&variant.ident);
        labels.push(label);
    }
    let unknown = format!("{{:?}} is not a {name}, which is one of {{:?}}");
    Ok(Bodies {
        like: quote!(<str as #types::Type<#types::Db>>),
        encode: quote! {
            let label: &str = match *self { #(Self::#variants => #labels,)* };
            #types::Encode::<#types::Db>::encode(label, arguments)
        },
        decode: quote! {
            match <&str as #types::Decode<#types::Db>>::decode(value)? {
                #(#labels => ::core::result::Result::Ok(Self::#variants),)*
                other => ::core::result::Result::Err(::std::format!(#unknown, other, [#(#labels),*]).into()),
            }
        },
    })
}

fn composite(fields: &Fields, case: Option<&LitStr>, types: &TokenStream) -> Result<Bodies> {
    let (mut members, mut names) = (Vec::new(), Vec::new());
    for (field, member) in fields.iter().filter_map(|f| Some((f, f.ident.as_ref()?))) {
        names.push(sql_name(member, &field.attrs, case)?);
        members.push(member);
    }
    Ok(Bodies {
        like: quote!(#types::FieldReader),
        encode: quote!(#types::FieldWriter::new(arguments)#(.field(#names, &self.#members))*.finish()),
        decode: quote! {
            let fields = #types::FieldReader::new(value)?;
            ::core::result::Result::Ok(Self { #(#members: fields.field(#names)?,)* })
        },
    })
}

/// What a variant or a field is called in SQL.
fn sql_name(ident: &Ident, attributes: &[Attribute], case: Option<&LitStr>) -> Result<String> {
    if let [Some(name)] = options(attributes, ["rename"])? {
        return Ok(name.value());
    }
    let name = ident.unraw().to_string();
    Ok(match case.map(LitStr::value).as_deref() {
        None | Some("snake_case") => name.to_snake_case(),
        Some("SCREAMING_SNAKE_CASE") => name.to_shouty_snake_case(),
        Some("kebab-case") => name.to_kebab_case(),
        Some("camelCase") => name.to_lower_camel_case(),
        Some("PascalCase") => name.to_upper_camel_case(),
        Some("lowercase") => name.to_lowercase(),
        Some("UPPERCASE") => name.to_uppercase(),
        Some(_) => {
            let cases = "snake_case, SCREAMING_SNAKE_CASE, kebab-case, camelCase, PascalCase, \
                         lowercase or UPPERCASE";
            return Err(Error::new_spanned(case, format!("expected {cases}")));
        }
    })
}

/// The value of each of `keys` in `#[sql(key = "value")]`. Any other key is an error.
fn options<const N: usize>(
    attributes: &[Attribute],
    keys: [&str; N],
) -> Result<[Option<LitStr>; N]> {
    let mut values = [const { None }; N];
    for attribute in attributes.iter().filter(|a| a.path().is_ident("sql")) {
        attribute.parse_nested_meta(|meta| {
            let place = keys.iter().position(|key| meta.path.is_ident(key));
            let place =
                place.ok_or_else(|| meta.error(format!("expected {}", keys.join(" or "))))?;
            values[place] = Some(meta.value()?.parse()?);
            Ok(())
        })?;
    }
    Ok(values)
}
